import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import arrays
from PIL import Image

from detr_d2 import UserError
from detr_d2.data import masks
from detr_d2.data.datasets.loading import load_data
from detr_d2.data.images import read_image
from tests.data.datasets.writers import load, write_coco
from tests.tiny import TINY, refusal, run


def test_harmless_flaws_are_mended_and_counted(tmp_path):
    def flaw(content, split):
        if split == "train":
            boxes = [[5, 5, 0, 9], [-2, 5, 12, 40], [30, 20, -10, -10]]
            for item, box in zip(content["annotations"], boxes, strict=True):
                item["bbox"] = box

    data = load(write_coco(tmp_path, flaw))
    boxes = [item["bbox"] for record in data.train for item in record["annotations"]]
    assert boxes == [[0, 5, 10, 40], [20, 10, 30, 20]]
    assert len(data.notes) == 3 and all(note.startswith("1 ") for note in data.notes)


def test_real_problems_come_in_one_message(tmp_path, capsys):
    def flaw(content, split):
        if split == "train":
            content["annotations"][0]["category_id"] = 9
            content["annotations"][1]["bbox"] = [500, 5, 9, 9]
        else:
            content["images"][0]["width"] = 81

    write_coco(tmp_path, flaw)
    message = refusal(capsys, "check", tmp_path)
    for cause in [
        "train/annotations.json, annotation id 0: its category_id 9",
        "far outside",
        "val/annotations.json, image id 0: the labels are for 81x40",
    ]:
        assert cause in message


def test_a_class_only_in_validation_is_named(tmp_path):
    def rename(content, split):
        content["categories"][0]["name"] = "cat" if split == "train" else "kat"

    with pytest.raises(UserError, match="'kat' is not a trained class"):
        load(write_coco(tmp_path, rename))


def test_masks_cannot_be_trained_from_boxes(tmp_path):
    with pytest.raises(UserError, match=r"boxes but no masks.*--masks-from-boxes"):
        load(write_coco(tmp_path), "masks")


def test_check_describes_the_data_and_names_unused_files(tmp_path, capsys):
    root = write_coco(tmp_path / "data")
    (root / "labels.tfrecord").write_bytes(b"?")
    settings = TINY | {"INPUT.MIN_SIZE_TRAIN": 320}
    run("check", root, "--sheet", tmp_path / "sheet.jpg", "--augmented", settings)
    output = capsys.readouterr().out
    assert "crème brûlée" in output and f"{root}/labels.tfrecord: not used" in output
    assert Image.open(tmp_path / "sheet.jpg").width > 1000


@pytest.mark.parametrize(
    ("mode", "color", "suffix", "expected"),
    [
        ("L", 90, "png", (90, 90, 90)),
        ("1", 1, "png", (255, 255, 255)),
        ("P", (200, 10, 30), "png", (200, 10, 30)),
        ("RGBA", (200, 10, 30, 0), "png", (255, 255, 255)),
        ("LA", (90, 255), "png", (90, 90, 90)),
        ("CMYK", (0, 255, 255, 0), "jpg", (255, 0, 0)),
        ("I;16", 257 * 90, "png", (90, 90, 90)),
        ("I;16B", 257 * 90, "tif", (90, 90, 90)),
        ("F", 0.2, "tif", (51, 51, 51)),
    ],
)
def test_image_modes(tmp_path, mode, color, suffix, expected):
    Image.new(mode, (8, 6), color).save(tmp_path / f"图.{suffix}")
    pixels = read_image(tmp_path / f"图.{suffix}")
    assert pixels.shape == (6, 8, 3) and np.abs(pixels - np.array(expected)).max() <= 2


@pytest.mark.parametrize("as_stored", [False, True])
@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_labels_land_on_the_object_under_every_exif_orientation(tmp_path, as_stored, suffix):
    stored = np.zeros((40, 64), np.uint8)
    stored[8:16, 16:48] = 255
    stored[16:24, 16:24] = 255
    content = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "mark"}]}
    for orientation in range(1, 9):
        exif, path = Image.Exif(), tmp_path / f"{orientation}.{suffix}"
        exif[274] = orientation
        Image.fromarray(stored).save(path, exif=exif)
        seen = (stored if as_stored else read_image(path)[:, :, 0]) > 127
        size = dict(zip(("height", "width"), seen.shape, strict=True))
        content["images"].append({"id": orientation, "file_name": path.name, **size})
        item = {"image_id": orientation, "category_id": 1, "segmentation": masks.encode(seen)}
        content["annotations"].append(item)
    (tmp_path / "labels.json").write_text(json.dumps(content))
    for record in load_data([str(tmp_path / "labels.json")], [], "masks").train:
        bright, item = read_image(record["file_name"])[:, :, 0] > 127, record["annotations"][0]
        rows, columns = bright.nonzero()
        assert item["bbox"] == [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        assert np.array_equal(masks.decode(item["segmentation"]), bright)


@given(arrays(bool, (23, 37)))
def test_both_kinds_of_rle_are_read_and_a_wrong_length_is_refused(mask):
    rle = masks.encode(mask)
    edges = np.flatnonzero(np.diff(mask.T.ravel(), prepend=False))
    runs = np.diff([0, *edges, mask.size]).tolist()
    assert (
        masks.checked_rle(rle, 23, 37) == masks.checked_rle(rle | {"counts": runs}, 23, 37) == rle
    )
    with pytest.raises(ValueError, match="add up"):
        masks.checked_rle(rle | {"size": [23, 38]}, 23, 38)
