import contextlib
import json
import shutil
import unicodedata
from functools import partial

import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode
from hypothesis import given, settings
from hypothesis import strategies as st

from detr_d2 import UserError
from detr_d2.data.datasets.entries import find_splits
from detr_d2.data.datasets.loading import load_data
from tests.data.datasets.writers import (
    LABELS,
    coco_content,
    labels_of,
    load,
    write_coco,
    write_image,
    write_voc,
    write_yolo,
)

WRITERS = {
    "coco": write_coco,
    "voc": write_voc,
    "voc folders": partial(write_voc, image_sets=False),
    "yolo": write_yolo,
    "yolo polygons": partial(write_yolo, polygons=True, layout="{kind}/{split}"),
}
SPELLINGS = {
    "clean": lambda text: text,
    "byte-order mark": lambda text: "\ufeff" + text,
    "decomposed accents": lambda text: unicodedata.normalize("NFD", text),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "blank lines": lambda text: text.replace("\n", " \n\n") + "\n\n",
}


def label_files(root):
    return sorted(p for p in root.rglob("*") if p.suffix in (".json", ".xml", ".txt", ".yaml"))


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("kind", WRITERS)
def test_every_format_and_spelling_gives_the_same_records(tmp_path, kind, spelling):
    root = WRITERS[kind](tmp_path)
    for path in label_files(root):
        path.write_bytes(SPELLINGS[spelling](path.read_text()).encode())
        (path.parent / f"._{path.name}").write_bytes(b"\0\5")
    for folder in {path.parent for path in root.rglob("*.jpg")}:
        (folder / "._a.jpg").write_bytes(b"\0\5")
        (folder / ".DS_Store").write_bytes(b"\0")
    assert labels_of(load(root)) == LABELS


@pytest.mark.parametrize("kind", WRITERS)
def test_the_case_of_folders_and_extensions_may_vary(tmp_path, kind):
    root = WRITERS[kind](tmp_path)
    for path in sorted(root.rglob("*"), reverse=True):
        path.rename(
            path.with_name(path.name.upper())
            if path.is_dir()
            else path.with_suffix(path.suffix.upper())
        )
    assert labels_of(load(root)) == LABELS


def renumber(content, ids):
    for category in content["categories"]:
        category["id"] = ids[category["id"]]
    for item in content["annotations"]:
        item["category_id"] = ids[item["category_id"]]


def splits_disagree(content, split):
    renumber(content, [7, 90] if split == "train" else [2, 1])


def string_ids(content, split):
    renumber(content, ["x", "y"])
    for item in content["annotations"]:
        item |= {"image_id": str(item["image_id"]), "bbox": [f"{v:e}" for v in item["bbox"]]}


def roboflow(content, split):
    renumber(content, [1, 2])
    for category in content["categories"]:
        category["supercategory"] = "cat"
    content["categories"].insert(0, {"id": 0, "name": "cat", "supercategory": "none"})


def labelme(content, split):
    renumber(content, [1, 2])
    content["categories"].insert(0, {"id": 0, "name": "_background_", "supercategory": None})


def stale_paths(content, split):
    prefixes = ["C:\\Users\\me\\", "/data/upload/3/", "..\\old\\"]
    for image, prefix in zip(content["images"], prefixes, strict=False):
        image["file_name"] = prefix + image["file_name"].replace("é", "e\u0301")


def sloppy_fields(content, split):
    for item in content["annotations"]:
        item |= {"id": 0, "segmentation": [[]], "ignore": 0, "area": None, "iscrowd": False}
    for image in content["images"]:
        del image["width"], image["height"]


@pytest.mark.parametrize(
    "change", [splits_disagree, string_ids, roboflow, labelme, stale_paths, sloppy_fields]
)
def test_coco_as_tools_export_it(tmp_path, change):
    data = load(write_coco(tmp_path, change))
    assert labels_of(data) == LABELS
    assert len(data.classes) == 2


def test_own_ids_are_kept_for_each_split(tmp_path):
    data = load(write_coco(tmp_path, splits_disagree))
    assert [category.id for category in data.classes] == [7, 90]
    assert list(data.test_ids.values()) == [[2, 1]]


def test_namesakes_stay_two_classes(tmp_path):
    data = load(
        write_coco(tmp_path, lambda content, _: content["categories"][1].update(name="cat"))
    )
    assert [(c.id, c.name) for c in data.classes] == [(0, "cat"), (1, "cat")]
    assert data.train.labels.tolist() == [0, 1, 1]


def test_cocos_own_layout(tmp_path):
    (tmp_path / "annotations").mkdir()
    for split, images in LABELS.items():
        for stem in images:
            write_image(tmp_path / f"{split}2017" / f"{stem}.jpg")
        for kind in ("instances", "captions", "person_keypoints"):
            content = json.dumps(coco_content(images if kind == "instances" else {}))
            (tmp_path / f"annotations/{kind}_{split}2017.json").write_text(content)
    assert labels_of(load(tmp_path)) == LABELS


def test_a_namesake_in_another_split_is_not_taken_for_a_missing_image(tmp_path):
    write_coco(tmp_path)
    (tmp_path / "train/a.jpg").rename(tmp_path / "val/a.jpg")
    assert set(labels_of(load(tmp_path))["train"]) == {"été", "c"}


def test_ambiguous_files_are_listed(tmp_path):
    write_coco(tmp_path)
    (tmp_path / "train/annotations_1.json").write_text(json.dumps(coco_content({"a": []})))
    assert find_splits(tmp_path, "boxes").splits["train"] == [
        str(tmp_path / "train/annotations.json")
    ]
    corrected = coco_content(LABELS["train"] | {"a": []})
    (tmp_path / "train/annotations_corrected.json").write_text(json.dumps(corrected))
    with pytest.raises(UserError, match=r"(?s)annotations\.json.*corrected\.json"):
        find_splits(tmp_path, "boxes")


def test_a_registered_dataset_is_validated_too(tmp_path):
    write_image(tmp_path / "a.jpg")
    item = {"bbox": [10, 5, 20, 20], "bbox_mode": BoxMode.XYWH_ABS, "category_id": 0}
    DatasetCatalog.register(
        "own", lambda: [{"file_name": tmp_path / "a.jpg", "annotations": [item]}]
    )
    MetadataCatalog.get("own").thing_classes = ["cat"]
    assert load_data(["own"], [], "boxes").train[0]["annotations"][0]["bbox"] == [10, 5, 30, 25]
    item["category_id"] = 1  # Detectron2 would train it as background
    with pytest.raises(UserError, match="category_id 1"):
        load_data(["own"], [], "boxes")


def test_entities_and_alias_bombs_are_refused(tmp_path):
    voc, yolo = write_voc(tmp_path / "voc"), write_yolo(tmp_path / "yolo")
    (voc / "Annotations/a.xml").write_text(
        '<!DOCTYPE a [<!ENTITY e "x">]><annotation>&e;</annotation>'
    )
    with pytest.raises(UserError, match="entities"):
        load(voc)
    (yolo / "data.yaml").write_text("a: &a [x]\nnames: [" + "*a," * 99 + "]")
    with pytest.raises(UserError, match="aliases"):
        load(yolo)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("2 .5 .5 .1 .1", "class 2"),
        ("0 40 20 8 8", "pixels"),
        ("0 0.5 0.5 0.1 0.1x", "0.1x"),
        ("0 .5 .5", "2 numbers"),
    ],
)
def test_a_bad_yolo_line_is_named(tmp_path, line, cause):
    (write_yolo(tmp_path) / "train/labels/a.txt").write_text(f"\n{line}")
    with pytest.raises(UserError, match=rf"a\.txt, line 2: .*{cause}"):
        load(tmp_path)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return [write(tmp_path_factory.mktemp("mutated")) for write in WRITERS.values()]


@contextlib.contextmanager
def holding(path, content):
    original = path.read_bytes()
    path.write_bytes(content)
    try:
        yield
    finally:
        path.write_bytes(original)


def assert_sound_or_refused(root, task="boxes"):
    with contextlib.suppress(UserError):
        data = load(root, task)
        for record in data.train:
            for item in record["annotations"]:
                x0, y0, x1, y1 = item["bbox"]
                assert 0 <= x0 < x1 <= record["width"] and 0 <= y0 < y1 <= record["height"]
                assert 0 <= item["category_id"] < len(data.classes)


@settings(max_examples=400)
@given(st.data())
def test_mutated_bytes_never_crash_a_reader(written, data):
    root = data.draw(st.sampled_from(written))
    path = data.draw(st.sampled_from([*label_files(root), min(root.rglob("a.jpg"))]))
    content = path.read_bytes()
    start = data.draw(st.integers(0, min(len(content), 900)))
    words = [b"", b"-", b"nan", b"1e999", b"null", b"[", b"{}", b'"', b"\xff", b"\0", b": ", b"\n"]
    insert = data.draw(st.sampled_from(words) | st.binary(max_size=3))
    with holding(path, content[:start] + insert + content[start + data.draw(st.integers(0, 12)) :]):
        assert_sound_or_refused(root)


@settings(max_examples=300)
@given(st.data())
def test_any_json_value_in_any_field_never_crashes(scenes, data):
    task = data.draw(st.sampled_from(["boxes", "masks", "panoptic"]))
    path = scenes / "train" / ("panoptic.json" if task == "panoptic" else "annotations.json")
    content = node = json.loads(path.read_text())
    while True:
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if not isinstance(node[key], dict | list) or data.draw(st.integers(0, 5)) == 0:
            break
        node = node[key]
    leaves = st.none() | st.integers() | st.floats() | st.text(max_size=4)
    node[key] = data.draw(
        st.recursive(leaves, lambda inner: st.lists(inner, max_size=6), max_leaves=8)
    )
    with holding(path, json.dumps(content).encode()):
        assert_sound_or_refused(scenes, task)


def test_a_named_training_file_is_not_also_validated_on(tmp_path):
    labels = str(write_coco(tmp_path) / "train/annotations.json")
    splits = find_splits(tmp_path / "train", "boxes", {"train": [labels]}).splits
    assert splits == {"train": [f"{labels}::fit"], "val": [f"{labels}::holdout"]}


def test_cvats_brush_masks_are_not_crowds(scenes, tmp_path):
    shutil.copytree(scenes / "val", tmp_path, dirs_exist_ok=True)
    content = json.loads((tmp_path / "annotations.json").read_text())
    for item in content["annotations"]:
        item |= {"iscrowd": 1, "attributes": {"occluded": False}}
    (tmp_path / "annotations.json").write_text(json.dumps(content))
    data = load_data([str(tmp_path / "annotations.json")], [], "masks")
    assert len(data.train.labels) == len(content["annotations"])


def test_a_yolo_file_elsewhere_names_the_classes_and_may_join_datasets(tmp_path):
    for name in ("one", "two"):
        write_yolo(tmp_path / name, layout="{kind}/{split}")
    (tmp_path / "one/images/train/a.xml").write_text("<annotation/>")
    (tmp_path / "one/joined.yaml").write_text(
        "train: [images/train, ../two/images/train]\nval: /yolo_training/images/val\n"
        "names: [no, on]"
    )
    data = load(tmp_path / "one/joined.yaml")
    assert [category.name for category in data.classes] == ["no", "on"]
    assert len({record["file_name"] for record in data.train}) == 6


def test_voc_in_subfolders_and_beside_labelmes_drawings(tmp_path):
    write_voc(tmp_path)
    shutil.copytree(tmp_path / "JPEGImages", tmp_path / "AnnotationsVisualization")
    (tmp_path / "Annotations").rename(tmp_path / "camera")
    (tmp_path / "Annotations").mkdir()
    (tmp_path / "camera").rename(tmp_path / "Annotations/camera")
    assert labels_of(load(tmp_path)) == LABELS


def test_images_of_one_name_are_split_by_their_folders(tmp_path):
    images = {f"scene{i}/rgb": [(0, 1, 1, 9, 9)] for i in range(40)}
    for stem in images:
        write_image(tmp_path / f"{stem}.jpg")
    (tmp_path / "labels.json").write_text(json.dumps(coco_content(images)))
    assert 25 < len(load(tmp_path).train) < 38
