"""Every label file is used or named, and labels reach their own photo or none."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from detr_d2 import UserError
from detr_d2.data.datasets.discovery import discover
from detr_d2.data.datasets.reading import read_entries
from detr_d2.data.datasets.validation import too_many_unreadable
from tests.data.datasets.writers import (
    coco_content,
    objects_of,
    read,
    voc_text,
    write_coco,
    write_files,
    write_voc,
    write_yolo,
)

BOX = [(0, 10, 5, 30, 25)]
STEMS = ["1", "2", "3", "4"]


def images(folder, stems=STEMS, suffix="jpg"):
    return {f"{folder}/{stem}.{suffix}": None for stem in stems}


def voc(folder, stems=STEMS):
    return {f"{folder}/{stem}.xml": voc_text() for stem in stems}


def coco(*names):
    return coco_content(dict.fromkeys(names, BOX))


def used(reading, root):
    records = [record for records in reading.records.values() for record in records]
    return sorted(str(Path(record["file_name"]).relative_to(root)) for record in records)


def sizes(root):
    splits, reading = discover(root, "boxes").splits, read(root)
    return {s: sum(len(reading.records[e]) for e in entries) for s, entries in splits.items()}


TWO_CAMERAS = images("cam1") | images("cam2", STEMS[1:])
BOTH = [f"cam{camera}/{stem}" for camera in (1, 2) for stem in STEMS]
NAMESAKES = {
    "another camera's": TWO_CAMERAS | {"a.json": coco(*BOTH)},
    "behind a stale prefix": TWO_CAMERAS | {"a.json": coco(*(f"C:/me/{name}" for name in BOTH))},
    "an unlabelled camera's": TWO_CAMERAS | {"a.json": coco(*BOTH[4:])},
    "its only photo": images("cam1") | {"a.json": coco(*BOTH[:5])},
    "a backup": images("images", STEMS[1:]) | images("old") | {"a.json": coco(*STEMS)},
    "beside XML": TWO_CAMERAS | voc("cam1") | voc("cam2"),
    "a mask": images("JPEGImages", STEMS[1:]) | images("gt", suffix="png") | voc("Annotations"),
    "a stale name in XML": images("x", STEMS[1:])
    | voc("x")
    | {"x/1.xml": voc_text(more="<filename>2.jpg</filename>")},
    "in a YOLO list": TWO_CAMERAS
    | images(".", ["1"])
    | {f"{name}.txt": "0 .5 .5 .1 .1" for name in BOTH}
    | {"data.yaml": "names: [a]\ntrain: all.txt", "all.txt": ".jpg\n".join([*BOTH, ""])},
}


@pytest.mark.parametrize("kind", NAMESAKES)
def test_the_labels_of_a_missing_photo_do_not_go_to_a_namesake(tmp_path, kind):
    reading = read(write_files(tmp_path, NAMESAKES[kind]))
    [lost] = [line for lines in reading.unreadable.values() for line in lines]
    assert "/1." in lost or " 1." in lost
    found = used(reading, tmp_path)
    assert len(found) == len(set(found)) and not any(p.startswith(("old", "gt")) for p in found)
    assert ("cam1/1.jpg" in found) == ("cam1/2.jpg" in found)


@pytest.mark.parametrize(
    "files",
    [
        images("cam1") | {"a.json": coco(*BOTH[4:])},
        images("left") | images("right", ["7"]) | {"a.json": coco(*(f"right/{s}" for s in STEMS))},
        images("round2") | voc("round2") | {"round1/a.json": coco(*STEMS)},
        {f"masks/{stem}.png": np.eye(40, 80, dtype="B") for stem in STEMS} | voc("Annotations"),
    ],
)
def test_labels_whose_photos_are_all_gone_take_no_others(tmp_path, files):
    write_files(tmp_path, files)
    try:
        lost = discover(tmp_path, "boxes").notes + list(objects_of(read(tmp_path)))
    except UserError as error:
        lost = [str(error)]
    assert "4 of its 4 images are missing" in lost[0] or "none of its images is there" in lost[0]


def test_photos_of_masks_are_photos(tmp_path):
    photos = images("masks", suffix="png")
    assert used(read(write_files(tmp_path, photos | voc("Annotations"))), tmp_path) == list(photos)


def test_splits_are_kept_beside_the_labels_that_they_were_made_from(tmp_path):
    splits = {"train.json": coco("1", "2"), "val.json": coco("3")}
    write_files(tmp_path, images("all") | voc("all") | splits)
    assert sizes(tmp_path) == {"train": 2, "val": 1}
    assert "all but 1 labelled in" in discover(tmp_path, "boxes").notes[0]


def test_of_equal_sets_yolo_is_read_before_coco(tmp_path):
    files = {f"labels/{stem}.txt": "0 .5 .5 .1 .1" for stem in STEMS} | {"a.json": coco(*STEMS)}
    write_files(tmp_path, images("images") | files | {"data.yaml": "names: [dog]"})
    assert [category.name for category in read(tmp_path).classes] == ["dog"]


def test_a_folder_of_empty_label_files_is_background(tmp_path):
    labels = {"train/1.txt": "0 .5 .5 .5 .5", "val/2.txt": ""}
    write_files(tmp_path, images("train", ["1"]) | images("val", ["2"]) | labels)
    assert sizes(tmp_path) == {"train": 1, "val": 1}


def test_photos_outside_the_given_folder_are_not_searched(tmp_path):
    write_files(tmp_path, images("other") | {"export/a.json": coco(*STEMS)})
    with pytest.raises(UserError, match="4 of its 4 images are missing"):
        read(tmp_path / "export")
    assert used(read(tmp_path), tmp_path) == list(images("other"))


def test_entries_of_a_relative_folder_can_be_read_again(tmp_path, monkeypatch):
    write_files(tmp_path / "set", images("other") | {"export/a.json": coco(*STEMS)})
    monkeypatch.chdir(tmp_path)
    assert len(objects_of(read(Path("set")))) == 4
    monkeypatch.chdir(tmp_path / "set")
    assert len(objects_of(read(Path(".")))) == 4


def test_bare_names_in_several_folders(tmp_path):
    write_files(
        tmp_path, images("x", STEMS[:2]) | images("y", STEMS[2:]) | {"a.json": coco(*STEMS)}
    )
    assert len(objects_of(read(tmp_path))) == 4


def test_a_few_bad_images_are_left_out_and_many_stop_the_run(tmp_path):
    stems = list(map(str, range(12)))
    write_files(tmp_path, images(".", stems[1:]) | {"a.json": coco(*stems), "1.jpg": b"?"})
    reading = read(tmp_path)
    [[missing, damaged]] = reading.unreadable.values()
    assert "0.jpg is missing" in missing and "1.jpg is not a readable image" in damaged
    assert set(objects_of(reading)) == set(stems[2:])
    write_files(tmp_path, {"2.jpg": b"?", "3.jpg": b"?"})
    with pytest.raises(UserError, match=r"(?s)4 of its 12 images.*3\.jpg"):
        read(tmp_path)
    assert not too_many_unreadable(50, 1000) and too_many_unreadable(51, 1000)


def test_a_yolo_label_whose_image_was_deleted(tmp_path):
    (write_yolo(tmp_path) / "train/images/a.jpg").unlink()
    assert read(tmp_path).unreadable[f"{tmp_path}/data.yaml::train"] == [
        f"{tmp_path}/train/labels/a.txt: its image is missing"
    ]


def test_rounds_in_different_formats_are_all_used(tmp_path):
    files = images("round1") | voc("round1") | images("round2") | {"round2/a.json": coco(*STEMS)}
    reading = read(write_files(tmp_path, files))
    assert used(reading, tmp_path) == [*images("round1"), *images("round2")]
    assert [category.name for category in reading.classes] == ["cat", "crème brûlée"]


def test_voc_folders_of_any_name_are_used(tmp_path):
    for folder in ("train", "eval", "batch2"):
        write_files(tmp_path, images(folder) | voc(folder))
    assert sizes(tmp_path) == {"train": 8, "val": 4}
    write_files(tmp_path, images("valid", ["1"]) | voc("valid", ["1"]))
    assert sizes(tmp_path) == {"train": 8, "val": 1, "test": 4}


def test_voc_beyond_its_lists(tmp_path):
    write_files(write_voc(tmp_path), images("batch2") | voc("batch2") | voc("Annotations", ["x"]))
    assert sizes(tmp_path) == {"train": 7, "val": 1}
    assert discover(tmp_path, "boxes").notes == [
        f"{tmp_path}/Annotations/x.xml: not used, as no split's list has it"
    ]


def test_a_mistyped_yolo_split_is_found_or_named(tmp_path):
    description = write_yolo(tmp_path) / "data.yaml"
    description.write_text(description.read_text().replace("../val/", "../vla/"))
    assert sizes(tmp_path) == {"train": 3, "val": 1}
    (tmp_path / "val").rename(tmp_path / "holdout")
    notes = "\n".join(discover(tmp_path, "boxes").notes)
    assert "`val: ../vla/images` is not in" in notes and "holdout/labels/d.txt: not used" in notes


def test_a_yolo_split_without_any_labels_stops_the_run(tmp_path):
    write_yolo(tmp_path, layout="{kind}/{split}")
    (tmp_path / "labels/val").rename(tmp_path / "labels/other")
    with pytest.raises(UserError, match=r"has a label file in .*labels/val"):
        read(tmp_path)


def test_the_same_labels_in_two_formats_are_read_once(tmp_path):
    write_coco(tmp_path / "coco")
    write_voc(tmp_path / "voc", image_sets=False)
    for number, image in enumerate(sorted(tmp_path.glob("coco/*/*.jpg"))):
        photo = Image.radial_gradient("L").resize((80, 40)).rotate(40 * number)
        photo.save(image)
        photo.save(tmp_path / "voc" / image.relative_to(tmp_path / "coco"), quality=95)
    assert sizes(tmp_path) == {"train": 3, "val": 1}
    assert all("(Pascal VOC XML): not used" in n for n in discover(tmp_path, "boxes").notes)
    shutil.copy(tmp_path / "coco/val/annotations.json", tmp_path / "coco/val/copy.json")
    assert sizes(tmp_path) == {"train": 3, "val": 1}


def test_each_list_of_classes_applies_to_its_own_folder(tmp_path):
    for folder, names in {"x": "cat\ndog", "y": "dog\ncat"}.items():
        files = {f"{folder}.png": None, f"{folder}.txt": "0 .5 .5 .5 .5", "classes.txt": names}
        write_files(tmp_path / folder, files)
    assert [objects[0][0] for objects in objects_of(read(tmp_path)).values()] == ["cat", "dog"]


def test_image_ids_are_unique(tmp_path):
    write_files(tmp_path, images("x") | voc("x") | images("y") | voc("y"))
    [records] = read(tmp_path).records.values()
    assert len({record["image_id"] for record in records}) == 8


@pytest.mark.parametrize(
    ("write", "entry", "count"),
    [
        (write_voc, "ImageSets/Main/val.txt", 1),
        (write_voc, "Annotations", 4),
        (write_yolo, "train/images", 3),
        (write_yolo, "data.yaml::val", 1),
        (write_coco, "train", 3),
    ],
)
def test_entries_that_users_type(tmp_path, write, entry, count):
    assert len(objects_of(read_entries([f"{write(tmp_path)}/{entry}"], [], "boxes"))) == count
