"""Masks saved as pictures."""

import numpy as np
import pytest

from detr_d2 import UserError
from tests.data.datasets.tool_files import CAT
from tests.data.datasets.writers import (
    masks_of,
    objects_of,
    read,
    write_files,
)


@pytest.mark.parametrize("name", ["masks/a.png", "PedMasks/a_mask.png", "images/a_mask.png"])
@pytest.mark.parametrize(
    "values",
    [np.uint8([1, 2]), np.uint16([300, 301]), np.uint8([255, 255]), np.eye(2, 3, dtype="B")],
)
def test_png_instance_masks(tmp_path, name, values):
    ids = np.zeros((40, 80, *values.shape[1:]), values.dtype)
    ids[5:25, 10:30], ids[30:, 70:] = values
    reading = read(write_files(tmp_path, {"images/a.png": None, name: ids}), "masks")
    assert objects_of(reading) == {"a": [("object", *CAT[1:]), ("object", 70, 30, 80, 40)]}
    assert [mask.sum() for mask in masks_of(reading)] == [400, 100]
    assert next(iter(reading.records.values()))[0]["file_name"].endswith("images/a.png")


@pytest.mark.parametrize(
    ("ground", "drawn"),
    [(0, 1), (255, 50), ((0, 0, 0), (128, 0, 0)), ((0, 0, 0, 0), (0, 0, 0, 255))],
)
def test_masks_of_one_value_have_an_object_for_each_area(tmp_path, ground, drawn):
    values = np.full((40, 80, *np.shape(ground)), ground, np.uint8)
    values[5:25, 10:30] = values[30:, 70:] = drawn
    reading = read(write_files(tmp_path, {"images/a.png": None, "masks/a.png": values}))
    assert objects_of(reading) == {"a": [("object", *CAT[1:]), ("object", 70, 30, 80, 40)]}


def test_among_numbered_masks_an_object_may_be_in_pieces(tmp_path):
    pieces, two = np.zeros((2, 40, 80), np.uint8)
    pieces[5:25, [10, 29]], two[:5, :2] = 1, (1, 2)
    files = {"a.png": None, "b.png": None, "masks/a.png": pieces, "masks/b.png": two}
    assert objects_of(read(write_files(tmp_path, files)))["a"] == [("object", *CAT[1:])]


def painted(folder, **rows):
    """By the photo's stem, the values of squares that stand apart in a row."""
    files = {}
    for stem, values in rows.items():
        mask = np.zeros((40, 80, *np.shape(values)[1:]), np.uint8)
        for place, value in enumerate(values):
            mask[5:15, 20 * place : 20 * place + 10] = value
        files |= {f"{folder}/{stem}.png": mask, f"{folder}/../images/{stem}.png": None}
    return files


def names_by_place(root, files):
    found = objects_of(read(write_files(root, files)))
    assert all(x1 - x0 == 10 for objects in found.values() for _, x0, _, x1, _ in objects)
    return {stem: [o[0] for o in sorted(found[stem], key=lambda o: o[1])] for stem in found}


CLASSES = {"a": [1, 2, 1], "b": [2, 2], "c": [1], "d": [2, 1, 1, 2]}


def test_in_masks_of_classes_each_area_is_an_object_of_its_value(tmp_path):
    files = painted("train/class_masks", **CLASSES) | painted("val/class_masks", e=[2], f=[1, 255])
    expected = {stem: list(map(str, values)) for stem, values in CLASSES.items()}
    assert names_by_place(tmp_path, files) == expected | {"e": ["2"], "f": ["1"]}


def test_classes_in_colour_are_named_by_it(tmp_path):
    files = painted("class_masks", a=[(128, 0, 0), (0, 0, 255), (128, 0, 0)])
    assert names_by_place(tmp_path, files) == {"a": ["#800000", "#0000ff", "#800000"]}


@pytest.mark.parametrize(
    "rows",
    [CLASSES, {"a": [1, 2, 1, 2]}, {stem: [1 + place % 2] for place, stem in enumerate("abcdef")}],
)
def test_values_that_could_be_either_go_by_their_folders_name(tmp_path, rows):
    with pytest.raises(UserError, match="a folder called class_masks or instance_masks"):
        read(write_files(tmp_path / "unsaid", painted("masks", **rows)))
    expected = {stem: list(map(str, values)) for stem, values in rows.items()}
    assert names_by_place(tmp_path / "classes", painted("class_masks", **rows)) == expected
    found = objects_of(read(write_files(tmp_path / "objects", painted("instance_masks", **rows))))
    assert [name for name, *_ in found["a"]] == ["object"] * len(set(rows["a"]))


def test_values_that_are_spread_by_the_number_of_objects_are_objects(tmp_path):
    rows = dict(zip("abcdefghi", [[200], [100, 200], [66, 133, 200]] * 3, strict=True))
    assert names_by_place(tmp_path, painted("masks", **rows))["c"] == ["object"] * 3


def test_values_that_count_up_are_objects_though_one_was_deleted(tmp_path):
    numbered = [list(range(1, count + 1)) for count in (1, 2, 3, 4)] * 2
    rows = dict(zip("abcdefghij", [*numbered, [1, 3], [2, 3, 4]], strict=True))
    assert names_by_place(tmp_path, painted("masks", **rows))["i"] == ["object"] * 2


def test_masks_of_classes_give_way_to_those_of_objects(tmp_path):
    files = painted("instance_masks", a=[1, 2]) | painted("semantic_masks", a=[1, 1])
    [[record]] = read(write_files(tmp_path, files)).records.values()
    assert "instance_masks" in record["source"]
