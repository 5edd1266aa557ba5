"""Which names of files and folders mean a split."""

import pytest

from detr_d2.data.datasets.discovery import discover
from tests.data.datasets.writers import coco_content, read, voc_text, write_files


def labelled(place):
    """A folder of VOC files, or a COCO file. Its one photo is named after the place."""
    stem = place.replace("/", "-").removesuffix(".json")
    if place.endswith(".json"):
        return {f"images/{stem}.jpg": None, place: coco_content({stem: [(0, 10, 5, 30, 25)]})}
    return {f"{place}/{stem}.jpg": None, f"{place}/{stem}.xml": voc_text()}


@pytest.mark.parametrize(
    "expected",
    [
        {"beaker": "train", "test_tube": "train"},
        {"day1": "train", "valid_tickets": "train"},
        {"fruit_all.json": "train", "fruit_val.json": "val"},
        {"pascal_trainval2007.json": "train", "pascal_test2007.json": "test"},
        {"TrainImages": "train", "test_night": "test"},
        {"train_day": "train", "test_night": "test"},
        {"train/beaker": "train", "train/test_tube": "train", "val/test_tube": "val"},
        {"train/train_station": "train", "test/train_station": "test"},
        {"beakers.json": "train", "test_tubes.json": "train"},
        {"day1": "train", "test_set": "test", "Validation 2": "val"},
        {"train": "train", "test_night": "test"},
        {"fruit_train.json": "train", "fruit_val.json": "val"},
        {"fruit.json": "train", "fruit_test.json": "test"},
    ],
    ids=" ".join,
)
def test_a_word_among_others_is_a_split_only_beside_another(tmp_path, expected):
    for place in expected:
        write_files(tmp_path, labelled(place))
    splits, records = discover(tmp_path, "boxes").splits, read(tmp_path).records
    found = {
        record["file_name"].rpartition("/")[2]: split
        for split, entries in splits.items()
        for entry in entries
        for record in records[entry]
    }
    assert found == {
        next(iter(labelled(place))).rpartition("/")[2]: split for place, split in expected.items()
    }


def test_the_user_hears_how_to_make_it_a_split(tmp_path):
    write_files(tmp_path, labelled("day") | labelled("test_night"))
    assert discover(tmp_path, "boxes").notes == [
        f"{tmp_path}/test_night: not taken for a split. If it is one, call it `test`"
    ]
