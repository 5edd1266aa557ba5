"""Near-copies are found under flips and shifts, and images that are merely alike are not."""

import base64
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from detectron2.data import DatasetCatalog
from PIL import Image

import detr_d2
from detr_d2.checkpoint.description import seen_images
from detr_d2.data.datasets.loading import Records
from detr_d2.data.fingerprints import are_copies, fingerprint, stacked, twins, with_layout
from detr_d2.data.unlabeled import Unlabeled, without_labelled
from detr_d2.files import write_json
from tests.tiny import TINY, run, saved

ONE_STEP = TINY | {"SOLVER.MAX_ITER": 1, "TEST.LOSS_IMAGES": 0}
HEIGHT, WIDTH = 150, 200
BOX = (20, 30, 90, 80)
# Written by a release whose checkpoints had no `seen_image_details`, for `draw_waves()`.
STORED_WAVES = (
    "G6PwNo81nDvnNZ0xIDLQMcWij7AQNpKxU6fhKGyx/6J2LH6sirCsKkKoqihANKGz17L6s6mvc688K4CpjLGOL3qt"
    "CjRGsaqpzTRmNmY2"
)


def draw_waves():
    rows, columns = np.mgrid[:96, :128]
    phases = np.dstack([rows * columns / 400, rows / 7, columns / 11])
    return (127 + 120 * np.sin(phases)).astype(np.uint8)


def draw_texture(seed, contrast=40, lighting=0):
    """Grey, with `lighting` grey levels between its left edge and its middle."""
    noise = np.random.default_rng(seed).normal(0, contrast, (15, 20))
    grey = 128 + cv2.resize(noise, (WIDTH, HEIGHT), interpolation=cv2.INTER_CUBIC)
    grey += np.linspace(-lighting, lighting, WIDTH)
    return np.dstack([grey.clip(0, 255).astype(np.uint8)] * 3)


def draw_box_mask(box=BOX):
    mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    mask[box[1] : box[3], box[0] : box[2]] = 1
    return mask


def shift_right(array):
    return np.pad(array, [(0, 0), (WIDTH // 50, 0), (0, 0)][: array.ndim])[:, :WIDTH]


def make_fingerprints(pictures, masks=None):
    """Each picture's box surrounds its mask."""
    result = []
    for index, picture in enumerate(map(np.ascontiguousarray, pictures)):
        result.append(fingerprint(picture.tobytes(), picture))
        if masks:
            x, y, width, height = cv2.boundingRect(np.ascontiguousarray(masks[index]))
            box = np.array([[x, y, x + width, y + height]]) / (picture.shape[1::-1] * 2)
            result[-1] = with_layout(result[-1], box)
    return stacked(result)


def write_labelled(directory, pictures, edit=lambda array: array, quality=92):
    directory.mkdir(parents=True)
    box = cv2.boundingRect(np.ascontiguousarray(edit(draw_box_mask())))
    for index, picture in enumerate(pictures):
        Image.fromarray(edit(picture)).save(directory / f"{index}.jpg", quality=quality)
    indices = range(len(pictures))
    content = {
        "images": [{"id": index, "file_name": f"{index}.jpg"} for index in indices],
        "categories": [{"id": 1, "name": "defect"}],
        "annotations": [{"image_id": index, "category_id": 1, "bbox": box} for index in indices],
    }
    write_json(directory / "labels.json", content)
    return directory


@pytest.mark.parametrize("is_flipped", [False, True])
@pytest.mark.parametrize("turn_count", range(4))
def test_every_orientation_is_a_copy_with_or_without_labels(turn_count, is_flipped):
    def orient(array):
        return np.rot90(np.fliplr(array) if is_flipped else array, turn_count)

    pictures, masks = [draw_texture(seed) for seed in range(12)], [draw_box_mask()] * 12
    known = make_fingerprints(pictures[:6], masks)
    expected = [True] * 6 + [False] * 6
    unlabelled = make_fingerprints([orient(picture // 8 * 8) for picture in pictures])
    assert are_copies(unlabelled, known).tolist() == expected
    shifted = ([orient(shift_right(array)) for array in side] for side in (pictures, masks))
    assert are_copies(make_fingerprints(*shifted), known).tolist() == expected


def test_a_copy_is_found_among_several_flips_of_its_photo():
    picture = draw_texture(0)
    known = make_fingerprints([picture, np.fliplr(picture), np.flipud(picture)])
    assert are_copies(make_fingerprints([picture // 8 * 8]), known).all()
    assert twins(make_fingerprints([picture, draw_texture(1), np.rot90(picture)])).tolist() == [
        [0, 2]
    ]


@pytest.mark.parametrize("has_stripe", [False, True])
def test_shared_lighting_and_boxes_make_no_copy(has_stripe):
    pictures = [draw_texture(seed, contrast=3, lighting=70) for seed in range(40)]
    for picture in pictures if has_stripe else ():
        picture[:, 50:62] = 250
    images = make_fingerprints(pictures, [draw_box_mask()] * 40)
    assert not are_copies(images[20:], images[:20]).any()


def test_another_object_at_the_same_position_before_a_fixed_camera_is_no_copy():
    background, is_object = draw_texture(0), draw_box_mask()[:, :, None]
    pictures = [np.where(is_object, draw_texture(seed), background) for seed in range(1, 21)]
    images = make_fingerprints(pictures, [draw_box_mask()] * 20)
    assert not are_copies(images[10:], images[:10]).any()


def test_self_training_loses_only_the_frames_around_a_scored_image():
    pictures = [draw_texture(seed, contrast=6, lighting=70) for seed in range(12)]
    train, scored = make_fingerprints([draw_texture(99)]), make_fingerprints(pictures[:2])
    frames = make_fingerprints([shift_right(pictures[0]), *pictures[2:]])
    empty = {"width": WIDTH, "height": HEIGHT, "annotations": []}
    records = [
        empty | {"file_name": str(index), "fingerprint": frame.tobytes()}
        for index, frame in enumerate(frames)
    ]
    kept = without_labelled(Unlabeled([], Records(records), []), train, scored)
    assert kept.paths == [str(index) for index in range(1, 11)]


def test_a_photo_and_its_mirror_stay_on_one_side(tmp_path):
    pictures = [draw_texture(seed) for seed in range(30)]
    write_labelled(tmp_path / "upright", pictures)
    write_labelled(tmp_path / "mirrored", pictures, np.fliplr)
    names = detr_d2.register_dataset("mirrors", [tmp_path / "upright", tmp_path / "mirrored"])
    train, val = (
        [Path(d["file_name"]).name for d in DatasetCatalog.get(n)] for n in names.values()
    )
    assert len(train) + len(val) == 60 and len(val) >= 10
    assert not set(train) & set(val)


@pytest.mark.parametrize("stores_details", [True, False])
def test_check_and_evaluation_leave_out_the_same_images(tmp_path, capsys, stores_details):
    pictures, data = [draw_texture(seed) for seed in range(16)], tmp_path / "data"
    write_labelled(data / "train", pictures[:10])
    write_labelled(data / "val", pictures[14:])
    write_labelled(data / "test", pictures[2:14], shift_right)
    run("check", data, TINY)
    assert "8 more are not scored" in capsys.readouterr().out

    weights = detr_d2.train(data, output=tmp_path / "run", overrides=ONE_STEP).weights
    content = saved(weights)
    assert len(content["detr_d2"]["seen_image_details"]) < 10 * 220
    if stores_details:
        shutil.rmtree(data / "train")
    else:
        del content["detr_d2"]["seen_image_details"]
        torch.save(content, weights)
    assert detr_d2.evaluate(weights, data, split="test")["left_out"]["seen"] == 8


def test_a_fingerprint_stored_without_detail_finds_a_resized_copy():
    known = seen_images({"seen_images": STORED_WAVES})
    images = make_fingerprints([cv2.resize(draw_waves(), (100, 70)), draw_texture(0)])
    assert are_copies(images, known).tolist() == [True, False]
    current = with_layout(fingerprint(b"file", draw_waves()), np.array([[0.1, 0.2, 0.5, 0.6]]))
    assert current[:8] == base64.b64decode(STORED_WAVES)[:8]
    np.testing.assert_allclose(stacked([current])["sketch"], known["sketch"], atol=1e-3)


def test_only_the_same_picture_replaces_labels_and_is_named(tmp_path, capsys):
    pictures = [draw_texture(seed) for seed in range(6)]
    next_frame = pictures[1].copy()
    next_frame[100:106, 150:156] ^= 128  # a small object has arrived
    smaller = cv2.resize(pictures[0], (150, 112), interpolation=cv2.INTER_AREA)
    first = write_labelled(tmp_path / "first", pictures)
    later = [smaller, next_frame, np.fliplr(pictures[2])]
    second = write_labelled(tmp_path / "second", later, quality=60)
    run("convert", first, "--data", second, "--output", tmp_path / "joined")
    output = capsys.readouterr().out
    assert "Wrote 8 train images" in output
    assert f"{first / '0.jpg'}, replaced by {second / '0.jpg'}" in output
