"""The shapes that labelling tools draw, as annotations."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from detr_d2.data import masks
from detr_d2.data.datasets.parsing import to_number
from detr_d2.data.datasets.records import Annotation, Findings

NO_AREA = "points, lines and other shapes without an area were left out"
_ELLIPSE_ANGLES = np.linspace(0, 2 * math.pi, 64, endpoint=False)


def box(label: int, corners: Iterable[Any]) -> Annotation:
    x0, y0, x1, y1 = map(to_number, corners)
    return Annotation(bbox=[x0, y0, x1, y1], category_id=label, iscrowd=0)


def sized_box(label: int, corner_and_size: Iterable[Any]) -> Annotation:
    x, y, width, height = map(to_number, corner_and_size)
    return Annotation(bbox=[x, y, x + width, y + height], category_id=label, iscrowd=0)


def centred_box(label: int, centre_and_size: Iterable[Any]) -> Annotation:
    x, y, width, height = map(to_number, centre_and_size)
    return sized_box(label, (x - width / 2, y - height / 2, width, height))


def rotated_box(
    upright: Annotation, degrees: float, pivot: Sequence[float] | None = None
) -> Annotation:
    """The box around a box that is turned clockwise, by default about its centre."""
    if not degrees:
        return upright
    corners = corners_of(upright["bbox"])
    turned = _rotate(corners, degrees, corners.mean(0) if pivot is None else np.array(pivot))
    return upright | {"bbox": masks.bounds([turned])}


def corners_of(bbox: Sequence[float]) -> np.ndarray:
    x0, y0, x1, y1 = bbox
    return np.array([[x0, y0], [x1, y0], [x1, y1], [x0, y1]], dtype=float)


def polygon(label: int, points: Any) -> Annotation:
    return outlined(label, [np.array(points, dtype=float).reshape(-1, 2)])


def ellipse(label: int, centre_and_radii: Iterable[Any], degrees: float = 0) -> Annotation:
    x, y, x_radius, y_radius = map(to_number, centre_and_radii)
    offsets = np.stack([x_radius * np.cos(_ELLIPSE_ANGLES), y_radius * np.sin(_ELLIPSE_ANGLES)], 1)
    centre = np.array([x, y])
    return polygon(label, _rotate(centre + offsets, degrees, centre))


def outlined(label: int, shape: masks.Shape) -> Annotation:
    empty = isinstance(shape, list) and not shape[0].size  # a click that drew nothing
    bbox = [0.0] * 4 if empty else masks.bounds(shape)
    return Annotation(bbox=bbox, category_id=label, iscrowd=0, segmentation=shape)


def joined(parts: list[Annotation], size: tuple[int, int]) -> list[Annotation]:
    """One object from a group, such as the visible pieces of a hidden thing. Boxes stay apart."""
    if len(parts) == 1 or not any("segmentation" in part for part in parts):
        return parts
    around = masks.bounds([corners_of(part["bbox"]) for part in parts])
    whole = box(parts[0]["category_id"], around)
    outlines = [part["segmentation"] for part in parts if "segmentation" in part]
    outlines = [shape for shape in outlines if isinstance(shape, dict) or len(shape[0]) > 2]
    if any(isinstance(shape, dict) for shape in outlines):
        if not np.abs(around).max() < 3 * max(size):  # drawing it could take any time
            raise ValueError("a shape of its group lies far outside the image")
        whole["segmentation"] = masks.union(outlines, size[1], size[0])
    elif outlines:
        whole["segmentation"] = [points for shape in outlines for points in shape]
    return [whole]


def without_repeats[T](rows: list[T], keys: Iterable[object], findings: Findings) -> list[T]:
    """A line that was saved twice is one object."""
    distinct: dict[object, T] = {}
    for key, row in zip(keys, rows, strict=True):
        distinct.setdefault(key, row)
    if repeats := len(rows) - len(distinct):
        findings.notes["repeated lines were read once"] += repeats
    return list(distinct.values())


def _rotate(points: np.ndarray, degrees: float, pivot: np.ndarray) -> np.ndarray:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return (points - pivot) @ np.array([[cos, sin], [-sin, cos]]) + pivot
