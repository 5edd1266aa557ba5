import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from detr_d2 import Predictor
from detr_d2.data import masks
from detr_d2.data.tile_grid import Tile, tile_grid
from detr_d2.modeling import tile_merge
from detr_d2.modeling.rle_masks import RleMasks
from detr_d2.modeling.tile_merge import merge_tiles
from tests.tiny import detections


def seen_in(tile, size, objects, score=0.9):
    """What a perfect detector finds of some boxes, with their rectangles as masks."""
    x0, y0, x1, y1 = tile.corners(*size)
    boxes = (np.array(objects) - [x0, y0, x0, y0]).clip(0, [x1 - x0, y1 - y0] * 2)
    boxes = boxes[(boxes[:, 2:] > boxes[:, :2]).all(1)].tolist()
    found = detections(boxes, [score] * len(boxes), size=(y1 - y0, x1 - x0))
    found.pred_masks = RleMasks(rectangle(box, found.image_size) for box in boxes)
    return found


def rectangle(box, size):
    mask = np.zeros(size, bool)
    mask[box[1] : box[3], box[0] : box[2]] = True
    return masks.encode(mask)


@settings(max_examples=40)
@given(st.integers(300, 600), st.integers(300, 600), st.sampled_from([20, 70, 280]), st.integers(0))
def test_objects_of_any_size_are_found_once_and_whole(width, height, extent, seed):
    rng, size, pitch = np.random.default_rng(seed), (height, width), extent + 20
    grid = np.mgrid[: width - pitch + 1 : pitch, : height - pitch + 1 : pitch].reshape(2, -1).T
    corners = rng.permutation(grid + rng.integers(15, size=grid.shape))[:12]
    objects, tiles = np.hstack([corners, corners + extent]).tolist(), tile_grid(*size, 120, 0.2)
    merged = merge_tiles([seen_in(tile, size, objects) for tile in tiles], tiles, None, size)
    boxes = merged.pred_boxes.tensor.round().int().tolist()
    assert sorted(boxes) == sorted(objects) and merged.scores.tolist() == pytest.approx(
        [0.9] * len(objects)
    )
    assert merged.pred_masks.rles == [rectangle(box, size) for box in boxes]


def test_a_piece_that_the_next_tile_does_not_confirm_counts_little():
    tiles, size = [Tile(0, 0, 100), Tile(75, 0, 100)], (100, 175)
    by_tile = [detections([[50, 20, 100, 60]], [0.9]), detections([], [])]
    assert merge_tiles(by_tile, tiles, None, size).scores.tolist() == pytest.approx([0.36])


def test_the_whole_image_counts_by_the_size_of_its_boxes():
    size = (400, 400)
    whole = detections([[0, 0, 200, 200], [300, 300, 310, 310]], [0.8, 0.8], size=size)
    merged = merge_tiles([detections([], [])], [Tile(0, 0, 100)], whole, size)
    assert merged.scores.tolist() == pytest.approx([0.8, 0.08])


def test_the_tile_merge_can_spare_occluded_neighbours():
    size = (400, 400)
    pair = detections([[100, 100, 200, 200], [125, 100, 225, 200]], [0.9, 0.8], size=size)
    merges = (merge_tiles([pair], [Tile(0, 0, 400)], None, size, 0.5, d) for d in (1.0, 0.1))
    assert list(map(len, merges)) == [1, 2]


@given(
    arrays(bool, (6, 6)), st.integers(0, 3), st.integers(0, 3), st.integers(0, 1), st.integers(0, 1)
)
def test_a_tile_mask_lands_on_its_own_pixels(mask, left, top, right, bottom):
    expected = np.pad(mask, [(top, bottom), (left, right)])
    tile = detections([[1, 1, 4, 5]], [0.9], size=mask.shape)
    tile.pred_masks = RleMasks([masks.encode(mask)])
    merged = merge_tiles([tile], [Tile(left, top, 6)], None, expected.shape)
    assert merged.pred_masks.rles == [masks.encode(expected)]


@pytest.mark.parametrize("size", [(900, 500), (500, 900)])
def test_many_boxes_are_merged_in_bands_to_the_same_result(monkeypatch, size):
    corners = np.mgrid[: size[1] - 50 : 45, : size[0] - 50 : 45].reshape(2, -1).T
    boxes = np.hstack([corners, corners + 40])
    twice = np.vstack([boxes, boxes + 3])
    found = detections(twice.tolist(), np.random.rand(len(twice)).tolist(), size=size)
    arguments = [found], [Tile(0, 0, 900)], None, size
    at_once = merge_tiles(*arguments).pred_boxes.tensor
    monkeypatch.setattr(tile_merge, "_BOXES_PER_NMS", 30)
    assert len(at_once) == len(boxes)
    assert torch.equal(merge_tiles(*arguments).pred_boxes.tensor, at_once)


def test_tiled_masks_are_placed_in_the_whole_image(trained, scenes):
    predictor = Predictor(trained("masks") / "model_final.pth", threshold=0, tile=48)
    found = predictor(min(scenes.glob("val/*.jpg")))["instances"]
    assert found.pred_masks.shape[1:] == (64, 96) and found.pred_masks.any()
    assert (found.pred_boxes.area() <= 48 * 48).any()
