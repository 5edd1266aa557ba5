"""From the detections in overlapping tiles, and in the whole image, to each object once.

Two tiles have seen the same object if their boxes agree inside the area that they share. An object
that some tile holds whole is taken from there, and a larger one is joined from its pieces.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import torch
from detectron2.structures import Boxes, Instances
from torch import Tensor
from torchvision.ops import box_iou

from detr_d2.data.masks import Rle, checked_rle, run_lengths, union
from detr_d2.data.tile_grid import Tile
from detr_d2.modeling.rle_masks import RleMasks
from detr_d2.modeling.techniques.center_nms import center_nms

PIECE_SCORE = 0.25  # from which a detection is looked for in the neighbouring tiles
_EDGE = 0.02  # a box this near a seam, as a share of the tile, is taken to be cut by it
_SAME_OBJECT = 0.5  # IoU inside the shared area
_NEAR = 0.15  # pieces agree on an edge within this share of the joined box
_INCOMPLETE = 0.4  # weight on the score of a piece whose rest no tile has found
_LARGE = 0.25  # of the short side; the whole image's boxes count in full from this size on
_BOXES_PER_NMS = 2000


def merge_tiles(
    by_tile: Sequence[Instances],
    tiles: Sequence[Tile],
    whole: Instances | None,
    size: tuple[int, int],
    iou: float = 0.6,
    distance: float = 1.0,
) -> Instances:
    """On the host, the best first. `iou` and `distance` are those of the final `center_nms`.

    Masks come and go as `RleMasks`. Fields other than boxes, scores and masks stay as they are.
    """
    windows = torch.tensor([tile.corners(*size) for tile in tiles])  # [tiles, 4]
    parts = [_in_image(found, window, size) for found, window in zip(by_tile, windows, strict=True)]
    groups = _same_objects(parts, windows)
    if whole is not None:
        parts.append(_in_image(whole, torch.tensor([0, 0, size[1], size[0]]), size))
        extents = whole.pred_boxes.area().sqrt() / min(size)
        parts[-1].scores = whole.scores * (extents / _LARGE).clamp(max=1)
    found = Instances.cat(parts)
    boxes, scores = found.pred_boxes.tensor.clone(), found.scores.float().clone()
    is_kept = ~found.cut_edges.any(1)
    pieces_of = {}
    for group in groups:
        members = torch.tensor(group)
        uncut = members[is_kept[members]]
        is_kept[members] = False
        members = uncut if len(uncut) else members
        best = int(members[scores[members].argmax()])
        boxes[best], is_complete = _joined(
            boxes[members], scores[members], found.cut_edges[members]
        )
        scores[best] *= 1 if is_complete else _INCOMPLETE
        is_kept[best], pieces_of[best] = True, [best] if len(uncut) else group

    candidates = Instances(size, pred_boxes=Boxes(boxes), scores=scores)
    candidates.pred_classes, candidates.rows = found.pred_classes, torch.arange(len(found))
    rows = _nms_in_bands(candidates[is_kept], iou, distance).rows
    merged = found[rows]
    merged.pred_boxes, merged.scores = Boxes(boxes[rows]), scores[rows]
    if found.has("pred_masks"):
        pieces = (pieces_of.get(row, [row]) for row in rows.tolist())
        merged.pred_masks = RleMasks(_joined_mask(found, one) for one in pieces)
    merged.remove("cut_edges")
    merged.remove("origins")
    return merged


def _in_image(found: Instances, window: Tensor, size: tuple[int, int]) -> Instances:
    """With boxes in the image's coordinates, `cut_edges` [N, 4] and the tile's `origins` [N, 2]."""
    boxes = found.pred_boxes.tensor + window[:2].repeat(2)
    is_seam = window != torch.tensor([0, 0, size[1], size[0]])
    is_at_edge = (boxes - window).abs() < _EDGE * (window[2:] - window[:2]).max()
    placed = Instances(size, **found.get_fields())
    placed.pred_boxes, placed.cut_edges = Boxes(boxes), is_at_edge & is_seam
    placed.origins = window[:2].expand(len(found), 2)
    return placed


def _same_objects(parts: Sequence[Instances], windows: Tensor) -> list[list[int]]:
    """Groups of rows of the concatenated parts. The surest links come first, and no group takes
    two detections of one tile, which keeps neighbours in a crowd apart."""
    tile_of = np.repeat(np.arange(len(parts)), [len(part) for part in parts]).tolist()
    scores = torch.cat([part.scores for part in parts])
    sure = (scores >= PIECE_SCORE).nonzero()[:, 0].tolist()
    group_of = {row: {tile_of[row]: row} for row in sure}
    for _, first, second in sorted(_links(parts, windows), reverse=True):
        if group_of[first].keys().isdisjoint(group_of[second]):
            group = group_of[first] | group_of[second]
            group_of.update(dict.fromkeys(group.values(), group))
    return [list(group.values()) for row, group in group_of.items() if row == min(group.values())]


def _links(parts: Sequence[Instances], windows: Tensor) -> Iterator[tuple[float, int, int]]:
    """How sure it is that two rows are one object, and those rows."""
    sure, start = {}, 0
    for tile, part in enumerate(parts):
        if len(rows := (part.scores >= PIECE_SCORE).nonzero()[:, 0]):
            boxes = part.pred_boxes.tensor[rows]
            sure[tile] = rows + start, boxes, part.scores[rows], part.pred_classes[rows]
        start += len(part)
    for tile, (rows, boxes, scores, classes) in sure.items():
        shared_starts = torch.maximum(windows[tile, :2], windows[:, :2])
        shared_ends = torch.minimum(windows[tile, 2:], windows[:, 2:])
        for other in (shared_starts < shared_ends).all(1).nonzero()[:, 0].tolist():
            if other <= tile or other not in sure:
                continue
            other_rows, other_boxes, other_scores, other_classes = sure[other]
            shared = shared_starts[other].repeat(2), shared_ends[other].repeat(2)
            overlaps = box_iou(boxes.clamp(*shared), other_boxes.clamp(*shared))
            is_same = (overlaps > _SAME_OBJECT) & (classes[:, None] == other_classes)
            own, others = is_same.nonzero().T
            sureness = overlaps[own, others] * scores[own] * other_scores[others]
            yield from zip(
                sureness.tolist(), rows[own].tolist(), other_rows[others].tolist(), strict=True
            )


def _joined(boxes: Tensor, scores: Tensor, cut_edges: Tensor) -> tuple[Tensor, bool]:
    """One box from several [N, 4], and whether each of its edges was seen. An edge is the mean of
    the pieces that reach it."""
    hull = torch.cat([boxes[:, :2].amin(0), boxes[:, 2:].amax(0)])
    reaches = (boxes - hull).abs() <= _NEAR * (hull[2:] - hull[:2]).repeat(2)
    weights = scores[:, None] * (~cut_edges & (reaches | ~cut_edges.any()))
    is_seen = weights.any(0)
    means = hull + (weights * (boxes - hull)).sum(0) / weights.sum(0)
    return torch.where(is_seen, means, hull), bool(is_seen.all())


def _joined_mask(found: Instances, rows: list[int]) -> Rle:
    size = found.image_size
    pieces = ((found.pred_masks.rles[row], found.origins[row].tolist()) for row in rows)
    placed = [_rle_in_image(rle, x, y, size) for rle, (x, y) in pieces]
    return placed[0] if len(placed) == 1 else union([*placed], *size)


def _nms_in_bands(found: Instances, iou: float, distance: float) -> Instances:
    """NMS compares all pairs. Boxes that overlap meet in some band, so many go band by band."""
    bands = math.ceil(len(found) / _BOXES_PER_NMS)
    if bands <= 1:
        return center_nms(found, iou, distance)
    axis = int(found.image_size[0] > found.image_size[1])  # across the longer side
    for start, end in pairwise(np.linspace(0, max(found.image_size), bands + 1).tolist()):
        boxes = found.pred_boxes.tensor
        in_band = (boxes[:, axis] <= end) & (boxes[:, axis + 2] >= start)
        found = Instances.cat([found[~in_band], center_nms(found[in_band], iou, distance)])
    return found[torch.argsort(found.scores, descending=True, stable=True)]


def _rle_in_image(rle: Rle, x: int, y: int, size: tuple[int, int]) -> Rle:
    """A tile's mask, moved to (x, y) of the image without ever being decoded."""
    (tile_height, tile_width), (height, width) = rle["size"], size
    run_ends = run_lengths(rle["counts"]).cumsum()  # counted down one column after the other
    # In the image, a run that goes on into the tile's next column stops and starts again.
    column_starts = np.arange(1, tile_width) * tile_height
    is_inside_before = run_ends.searchsorted(column_starts, "left") % 2 == 1
    is_inside_after = run_ends.searchsorted(column_starts, "right") % 2 == 1
    breaks = column_starts[is_inside_before & is_inside_after]
    stops = run_ends[1::2]
    firsts = np.concatenate([run_ends[::2][: len(stops)], breaks])
    lasts = np.concatenate([stops, breaks]) - 1

    def in_image(places: np.ndarray) -> np.ndarray:
        columns, rows = np.divmod(places, tile_height)
        return (columns + x) * height + rows + y

    # Where a tile is as high as the image, a stop and the next start fall together, and cancel.
    switches = np.setxor1d(in_image(firsts), in_image(lasts) + 1)
    runs = np.diff(switches[switches < height * width], prepend=0, append=height * width)
    return checked_rle({"size": size, "counts": runs.tolist()}, height, width)
