"""Ground-truth masks in their three forms: polygons, RLE and panoptic PNGs."""

from collections import defaultdict
from typing import Any

import cv2
import numpy as np
from pycocotools import mask as coco_mask
from scipy.spatial import KDTree

from detr_d2.data.datasets.records import Record
from detr_d2.data.decoding import MAX_PIXELS, turn_upright
from detr_d2.data.images import read_image

Rle = dict[str, Any]
Shape = Rle | list[np.ndarray]  # or polygons, each [points, 2]


def encode(mask: np.ndarray) -> Rle:
    by_columns = cv2.transpose(np.ascontiguousarray(mask, dtype=bool).view(np.uint8)).T
    return _as_text(coco_mask.encode(by_columns))


def encode_patch(patch: np.ndarray, left: int, top: int, height: int, width: int) -> Rle:
    """The mask of an image that is empty outside `patch`, at the cost of the patch's columns."""
    check_size(height, width)
    patch = patch[max(-top, 0) : max(height - top, 0), max(-left, 0) : max(width - left, 0)]
    left, top = max(left, 0), max(top, 0)
    columns = np.zeros((patch.shape[1], height), bool)
    columns[:, top : top + len(patch)] = patch.T
    edges = np.flatnonzero(np.diff(columns.ravel(), prepend=False, append=False)) + left * height
    runs = np.diff([0, *edges[edges < height * width], height * width])
    return checked_rle({"size": [height, width], "counts": runs.tolist()}, height, width)


def decode_patch(rle: Rle) -> tuple[np.ndarray, int, int]:
    """The part of a mask inside its box, with the box's left and top."""
    left, top, width, height = map(int, coco_mask.toBbox(rle))
    return decode_window(rle, left, top, left + width, top + height), left, top


def decode_window(rle: Rle, x0: int, y0: int, x1: int, y1: int) -> np.ndarray:
    """uint8 [y1 - y0, x1 - x0], at the cost of those columns."""
    height = rle["size"][0]
    run_ends = run_lengths(rle["counts"]).cumsum().clip(x0 * height, x1 * height)
    is_inside = (np.arange(len(run_ends)) % 2).astype(np.uint8)
    columns = is_inside.repeat(np.diff(run_ends, prepend=x0 * height)).reshape(-1, height)
    return columns[:, y0:y1].T


def check_size(height: int, width: int) -> None:
    if min(height, width) < 1 or height * width > MAX_PIXELS:
        raise ValueError(f"a mask cannot have {width}x{height} pixels")


def decode(rle: Rle) -> np.ndarray:
    return coco_mask.decode(rle)


def polygons_to_rle(polygons: list[np.ndarray], height: int, width: int) -> Rle:
    parts = coco_mask.frPyObjects([polygon.ravel().tolist() for polygon in polygons], height, width)
    return _as_text(coco_mask.merge(parts))


def checked_rle(rle: Rle, height: int, width: int) -> Rle:
    """Either kind of RLE as the compressed kind. pycocotools trusts its input, so it is checked."""
    if list(rle["size"]) != [height, width]:
        raise ValueError(f"its mask has the size {rle['size']}, the image {[height, width]}")
    counts = rle["counts"]
    runs = np.array(counts, np.int64) if isinstance(counts, list) else run_lengths(counts)
    if runs.ndim != 1 or (runs < 0).any() or runs.sum() != height * width:
        raise ValueError("the runs of its RLE mask do not add up to the image")
    whole = {"size": [height, width], "counts": runs.tolist()}
    return _as_text(coco_mask.frPyObjects(whole, height, width))


def read_segment_colors(record: Record) -> np.ndarray:
    """The panoptic PNG, [H, W, 3]. It is transformed as colours, since ids would not resize."""
    colors = read_image(record["pan_seg_file_name"])
    return np.ascontiguousarray(turn_upright(colors, record.get("pan_seg_orientation", 1)))


def colors_to_ids(colors: np.ndarray) -> np.ndarray:
    padded = np.zeros((*colors.shape[:-1], 4), np.uint8)  # no larger than the result
    padded[..., :3] = colors
    return padded.view("<i4")[..., 0]


def ids_to_colors(ids: np.ndarray) -> np.ndarray:
    return np.stack([ids, ids >> 8, ids >> 16], axis=-1).astype(np.uint8)


def record_rles(record: Record) -> list[Rle]:
    """The mask of each annotation at the image's own size."""
    if "pan_seg_file_name" in record:
        ids = colors_to_ids(read_segment_colors(record))
        return [encode(ids == item["segment_id"]) for item in record["annotations"]]
    size = record["height"], record["width"]
    return [to_rle(item["segmentation"], *size) for item in record["annotations"]]


def to_rle(shape: Shape, height: int, width: int) -> Rle:
    return shape if isinstance(shape, dict) else polygons_to_rle(shape, height, width)


def union(shapes: list[Shape], height: int, width: int) -> Rle:
    return _as_text(coco_mask.merge([to_rle(shape, height, width) for shape in shapes]))


def area(shape: Shape) -> float:
    if isinstance(shape, dict):
        return float(coco_mask.area(shape))
    return sum(cv2.contourArea(polygon.astype(np.float32)) for polygon in shape)


def bounds(shape: Shape) -> list[float]:
    """x0, y0, x1, y1."""
    if isinstance(shape, dict):
        left, top, width, height = coco_mask.toBbox(shape).tolist()
        return [left, top, left + width, top + height]
    points = np.concatenate(shape)
    return [*points.min(0).tolist(), *points.max(0).tolist()]


def to_one_polygon(shape: Shape) -> np.ndarray:
    """[points, 2]. Parts and holes hang on to the outline by bridges of no width."""
    outline, *others = _trace(shape) if isinstance(shape, dict) else shape
    if not others:
        return outline
    vertices = KDTree(outline)
    detours: dict[int, list[np.ndarray]] = defaultdict(list)
    for part in others:
        distances, nearest = vertices.query(part)
        start = distances.argmin()
        detours[nearest[start]] += [*part[start:], *part[: start + 1], outline[nearest[start]]]
    return np.array([p for index, point in enumerate(outline) for p in (point, *detours[index])])


def _trace(rle: Rle) -> list[np.ndarray]:
    """Outlines along the pixels' edges, the longest first."""
    patch, left, top = decode_patch(rle)
    # OpenCV follows the pixels' centres. At twice the size, those round to the corners.
    doubled = np.ascontiguousarray(patch.repeat(2, 0).repeat(2, 1))
    contours, _ = cv2.findContours(doubled, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    corners = [(contour[:, 0] + 1) // 2 + (left, top) for contour in contours]
    distinct = [points[(points != np.roll(points, 1, 0)).any(1)] for points in corners]
    return sorted((points.astype(float) for points in distinct), key=len, reverse=True)


def _as_text(rle: Rle) -> Rle:
    return {"size": [int(side) for side in rle["size"]], "counts": rle["counts"].decode()}


def run_lengths(counts: str | bytes) -> np.ndarray:
    """Signed base-32 numbers, each past the third relative to the one two places back."""
    digits = np.frombuffer(counts.encode() if isinstance(counts, str) else counts, np.uint8) - 48
    ends = np.flatnonzero(digits & 32 == 0)
    if not len(ends) or ends[-1] != len(digits) - 1 or digits.max() > 63:
        raise ValueError("its RLE mask is damaged")
    lengths = np.diff(ends, prepend=-1)
    starts = ends - lengths + 1
    places = np.arange(len(digits)) - np.repeat(starts, lengths)
    runs = np.add.reduceat((digits & 31).astype(np.int64) << 5 * places, starts)
    runs -= (digits[ends] >> 4 & 1).astype(np.int64) << 5 * lengths
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs
