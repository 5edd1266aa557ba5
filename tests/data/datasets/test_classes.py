import numpy as np
import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import register_coco_instances

from detr_d2 import UserError
from detr_d2.data import masks
from detr_d2.data.datasets.reading import read_entries
from detr_d2.data.datasets.records import Category
from tests.data.datasets.writers import (
    coco_content,
    objects_of,
    read,
    voc_text,
    write_coco,
    write_files,
    write_voc,
)


def named(root, *names):
    content = coco_content({"a": [(index, 10, 5, 30, 25) for index in range(len(names))]})
    content["categories"] = [{"id": index, "name": name} for index, name in enumerate(names)]
    return write_files(root, {"a.jpg": None, "labels.json": content})


def names_of(reading):
    return [item[0] for item in objects_of(reading)["a"]]


def test_spellings_of_a_name_are_one_class(tmp_path):
    reading = read(named(tmp_path, "crate", "crate ", "Crate", "b", "B"))
    assert [(c.id, c.name) for c in reading.classes] == [(0, "crate"), (3, "b"), (4, "B")]
    assert names_of(reading) == ["crate", "crate", "crate", "b", "B"]


def test_a_model_that_tells_spellings_apart_is_scored_on_both(tmp_path):
    classes = [Category(0, "Cat"), Category(1, "cat")]
    assert names_of(read(named(tmp_path, "cat", "Cat"), classes=classes)) == ["cat", "Cat"]


@pytest.mark.parametrize("name", [None, "", " ", "\x1b"])
def test_a_class_needs_a_name(tmp_path, name):
    with pytest.raises(UserError, match="category id 1: the class name is"):
        read(named(tmp_path, "cat", name))


def test_control_characters_are_dropped(tmp_path):
    assert names_of(read(named(tmp_path, "\x1b[2Jc\x07at\u202e"))) == ["cat"]


def test_classes_are_renamed_merged_and_kept(tmp_path):
    root = named(tmp_path, "car", "bus", "tree", "vehicle", "Dog")
    reading = read(root, keep=["vehicle", "dog"], rename=["car=vehicle", "BUS = vehicle"])
    assert [category.name for category in reading.classes] == ["vehicle", "Dog"]
    assert names_of(reading) == ["vehicle", "vehicle", "vehicle", "Dog"]


@pytest.mark.parametrize("choice", [{"keep": ["kat"]}, {"rename": ["kat=x"]}, {"rename": ["kat"]}])
def test_a_mistyped_choice_is_refused(tmp_path, choice):
    with pytest.raises(UserError, match=r"DATASETS\..*'kat'"):
        read(named(tmp_path, "cat"), **choice)


def test_a_class_that_validation_lacks_gets_a_free_id(tmp_path):
    def lacking(content, split):
        if split == "val":
            content["categories"] = [{"id": 1, "name": "cat"}]
            content["annotations"][0]["category_id"] = 1

    assert list(read(write_coco(tmp_path / "coco", lacking)).own_ids.values()) == [[0, 1], [1, 2]]
    voc = write_files(write_voc(tmp_path / "voc"), {"Annotations/d.xml": voc_text("crème brûlée")})
    assert list(read(voc).own_ids.values()) == [[0, 1], [0, 1]]


@pytest.mark.parametrize(("in_file", "expected"), [(123.5, 123.5), (None, 200)])
def test_a_registered_set_has_its_masks_areas(tmp_path, in_file, expected):
    content = coco_content({"a": [(0, 10.1, 5, 30, 25)]})
    content["annotations"][0] |= {"segmentation": [[10, 5, 30, 5, 30, 25]], "area": in_file}
    write_files(tmp_path, {"a.jpg": None, "a.json": content})
    register_coco_instances("with_areas", {}, str(tmp_path / "a.json"), str(tmp_path))
    try:
        [record] = read_entries(["with_areas"], [], "boxes").records["with_areas"]
    finally:
        DatasetCatalog.remove("with_areas")
        MetadataCatalog.remove("with_areas")
    assert record["annotations"][0]["area"] == expected


@pytest.mark.parametrize(("task", "names"), [("boxes", ["cat"]), ("panoptic", ["sky"])])
def test_a_registered_set_with_both_kinds_of_labels_is_read_by_the_task(tmp_path, task, names):
    write_files(tmp_path, {"a.jpg": None, "a.png": masks.ids_to_colors(np.full((40, 80), 9))})
    entry = {
        "file_name": tmp_path / "a.jpg",
        "pan_seg_file_name": str(tmp_path / "a.png"),
        "annotations": [{"bbox": [1, 1, 9, 9], "bbox_mode": 0, "category_id": 0}],
        "segments_info": [{"id": 9, "bbox": [0, 0, 80, 40], "category_id": 1}],
    }
    DatasetCatalog.register(f"both_{task}", lambda: [entry])
    MetadataCatalog.get(f"both_{task}").set(thing_classes=["cat"], stuff_classes=["cat", "sky"])
    assert names_of(read_entries([f"both_{task}"], [], task)) == names
