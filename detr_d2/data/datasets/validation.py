"""The one validator: checks records and their images, mends harmless flaws, reports the rest."""

import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np

from detr_d2.data import masks
from detr_d2.data.datasets.classes import regroup
from detr_d2.data.datasets.records import (
    MALFORMED,
    Annotation,
    Findings,
    Record,
    Split,
    Task,
    blame,
)
from detr_d2.data.datasets.shapes import corners_of
from detr_d2.data.decoding import orientation_steps, turn_upright
from detr_d2.data.images import ImageInfo, probe_all
from detr_d2.device import usable_cores
from detr_d2.errors import UserError, bullet_list

_SPECK = 4  # pixels; an object this thin is as well described by its box as by any mask
_OVERSHOOT = 0.03  # of the image's side; a hand that slips over the edge stays below it
_GET_MASKS = "make masks with `detr-d2 convert DATA --output DIR --masks-from-boxes`"


def too_many_unreadable(count: int, total: int) -> bool:
    """A few may be left out: up to 3 images or 5%, whichever is more, but never over a third."""
    return count > max(3, total / 20) or count > total / 3


def validate(split: Split, task: Task, findings: Findings) -> None:
    """Leaves the records in pixels of the upright images, with masks only if the task has them."""
    if task == "panoptic" and not any("pan_seg_file_name" in r for r in split.records):
        raise UserError("it has no panoptic labels, which MODEL.PANOPTIC_ON needs")
    objects = (item for record in split.records for item in record["annotations"])
    shapes = ("segmentation" in item or "segment_id" in item for item in objects)
    if task == "masks" and any(r["annotations"] for r in split.records) and not any(shapes):
        raise UserError(f"it has boxes but no masks. Leave MODEL.MASK_ON off, or {_GET_MASKS}")
    if task != "panoptic":
        _drop_stuff(split)

    readable = []
    infos = probe_all([record["file_name"] for record in split.records])
    for record, info in zip(split.records, infos, strict=True):
        if isinstance(info, UserError):
            split.unreadable.append(blame(record["source"], info))
        else:
            readable.append((record, info))
            record["fingerprint"], record["levels"] = info.fingerprint, info.levels
    total = len(readable) + len(split.unreadable)
    if too_many_unreadable(len(split.unreadable), total):
        raise UserError(
            f"{len(split.unreadable)} of its {total} images are missing or unreadable, which is "
            "too many to leave out. Give --data the folder that holds both images and labels, "
            f"or remove their labels:{bullet_list(split.unreadable)}"
        )
    drawn_upright = [record.pop("drawn_upright", False) for record, _ in readable]
    for (record, info), upright in zip(readable, drawn_upright, strict=True):
        if upright and _labelled_as_stored(record, info):
            _stretch_polygons(record, info)
    # Where its size does not tell if a photo was labelled as shown or as stored, the others do.
    votes = {_labelled_as_stored(record, info) for record, info in readable}
    usually_stored = True in votes and False not in votes
    _check_box_convention(readable)

    for (record, info), upright in zip(readable, drawn_upright, strict=True):
        stored = _labelled_as_stored(record, info)
        if stored is None and info.orientation != 1 and not upright:
            stored = usually_stored
            how = "stored, like the others" if stored else "viewers show them (see `check --sheet`)"
            findings.notes[f"EXIF-rotated images were taken to be labelled as {how}"] += 1
        elif stored:
            findings.notes["images labelled without their EXIF rotation were turned"] += 1
        with findings.blaming(record["source"]):
            _validate_record(record, info, bool(stored), task, findings)
    split.records = [record for record, _ in readable]
    if task != "boxes":
        _check_panoptic_files(split.records, task, findings)


def _drop_stuff(split: Split) -> None:
    things = [index for index, category in enumerate(split.categories) if category.is_thing]
    new_index = {old: new for new, old in enumerate(things)}
    moves = [new_index.get(index) for index in range(len(split.categories))]
    regroup(split, [split.categories[index] for index in things], moves)


def _stretch_polygons(record: Record, info: ImageInfo) -> None:
    """Label Studio's COCO export scales polygons, but not rectangles, to the stored size."""
    stretch = np.divide(info.upright, info.stored)
    record["width"], record["height"] = info.upright
    for item in record["annotations"]:
        if isinstance(raw := item.get("segmentation"), list):
            item["segmentation"] = [np.reshape(points, (-1, 2)) * stretch for points in raw]
            item["bbox"] = []


def _check_box_convention(readable: list[tuple[Record, ImageInfo]]) -> None:
    """Boxes that mean something else than their format says would be clipped into nonsense."""
    boxes, outside, largest = 0, [], 0.0
    for record, info in readable:
        relative = record.get("relative", False)
        width, height = (1, 1) if relative else info.upright
        if not relative and _labelled_as_stored(record, info):
            width, height = info.stored
        for item in record["annotations"]:
            if item["bbox"]:
                x0, y0, x1, y1 = item["bbox"]
                boxes += 1
                largest = max(largest, math.inf if relative else max(x1, y1))
                overshoot = max(-x0 / width, -y0 / height, x1 / width - 1, y1 / height - 1)
                if overshoot > _OVERSHOOT:
                    outside.append(record["source"])
    if 0 < largest <= 1.5:
        raise UserError("its boxes run from 0 to 1, where this format has pixels. Export it again")
    if len(outside) > max(2, boxes / 4):
        raise UserError(
            f"{len(outside)} of its {boxes} boxes reach well outside their images, so it is being "
            "misread. Corners may stand where width and height belong, or the images were resized "
            "or turned after labelling. Export it again, or clip the boxes if they are right. "
            f"The first is in {outside[0]}"
        )


def _labelled_as_stored(record: Record, info: ImageInfo) -> bool | None:
    declared = record["width"], record["height"]
    if info.stored == info.upright or declared not in (info.stored, info.upright):
        return None
    return declared == info.stored


def _validate_record(
    record: Record, info: ImageInfo, stored: bool, task: Task, findings: Findings
) -> None:
    width, height = info.stored if stored else info.upright
    if (record["width"] or width, record["height"] or height) != (width, height):
        raise ValueError(
            f"the labels are for {record['width']}x{record['height']} pixels, "
            f"but {record['file_name']} has {width}x{height}"
        )
    scale = (width, height) if record.pop("relative", False) else (1, 1)
    kept = []
    for number, item in enumerate(record["annotations"], 1):
        try:
            if _validate_object(item, width, height, scale, task, findings):
                kept.append(item)
        except MALFORMED as error:
            findings.add(f"{record['source']}, object {number}", error)
    record["annotations"] = kept
    record["width"], record["height"] = info.upright
    if stored:
        record["pan_seg_orientation"] = info.orientation
        for item in kept:
            _turn_object(item, info)


def _validate_object(
    item: Annotation,
    width: int,
    height: int,
    scale: tuple[int, int],
    task: Task,
    findings: Findings,
) -> bool:
    """False drops the object."""
    raw = item.pop("segmentation", None)
    needs_shape = task != "boxes" or not item["bbox"]
    shape = None
    if raw and needs_shape:
        shape = _read_shape(raw, width, height, scale)
    elif raw and "area" not in item:
        with suppress(*MALFORMED):  # it only tells small from large
            shape = _read_shape(raw, width, height, scale)
    in_pixels = max(item["bbox"], default=0) > _SPECK
    if in_pixels and shape and isinstance(shape, list) and max(masks.bounds(shape)) <= 1:
        findings.notes["polygons from 0 to 1, beside a box in pixels, were scaled"] += 1
        shape = [polygon * (width, height) for polygon in shape]
    if item["bbox"]:
        x0, y0, x1, y1 = item["bbox"]
        x0, y0, x1, y1 = x0 * scale[0], y0 * scale[1], x1 * scale[0], y1 * scale[1]
    elif shape:
        x0, y0, x1, y1 = masks.bounds(shape)
    else:
        raise ValueError("it has neither a box nor a mask")

    if not math.isfinite(x0 + y0 + x1 + y1):
        raise ValueError("its box is not made of finite numbers")
    if x1 < x0 or y1 < y0:
        findings.notes["boxes drawn backwards were turned round"] += 1
        (x0, x1), (y0, y1) = sorted((x0, x1)), sorted((y0, y1))
    if x0 < 0 or y0 < 0 or x1 > width or y1 > height:
        apart = max(x0 - width, y0 - height, -x1, -y1) > _SPECK
        if apart or x0 < -width or y0 < -height or x1 > 2 * width or y1 > 2 * height:
            box = [round(value, 1) for value in (x0, y0, x1, y1)]
            raise ValueError(f"its box {box} lies far outside the {width}x{height} image")
        if max(-x0, -y0, x1 - width, y1 - height) > 0.01:  # less is rounding
            findings.notes["boxes that reached outside their image were clipped"] += 1
        x0, y0, x1, y1 = max(x0, 0), max(y0, 0), min(x1, width), min(y1, height)
    if x1 - x0 < 1e-3 or y1 - y0 < 1e-3:
        findings.notes["boxes of zero size were dropped"] += 1
        return False
    item["bbox"] = [x0, y0, x1, y1]
    if item["iscrowd"]:
        findings.notes["objects are marked as crowds, and are neither trained on nor scored"] += 1
    if not 0 < item.get("area", 0) < math.inf:
        item["area"] = (masks.area(shape) if shape else 0) or (x1 - x0) * (y1 - y0)

    if task == "any":
        if shape and masks.area(shape):
            item["segmentation"] = shape
    elif task != "boxes" and "segment_id" not in item:
        if not shape:
            if min(x1 - x0, y1 - y0) > _SPECK and not item["iscrowd"]:
                raise ValueError(f"it has a box but no mask. For MODEL.MASK_ON, {_GET_MASKS}")
            findings.notes["specks and crowds without a mask got their box as one"] += 1
            shape = [corners_of(item["bbox"])]
        item["segmentation"] = shape
    return True


def _read_shape(raw: Any, width: int, height: int, scale: tuple[int, int]) -> Any:
    """Compressed RLE, or a list of polygons [points, 2]."""
    if isinstance(raw, dict):
        return masks.checked_rle(raw, height, width)
    flat = isinstance(raw[0], int | float | str)  # one polygon, without the list around it
    polygons = []
    for points in [raw] if flat else raw:
        values = np.array(points, dtype=float)
        if values.size % 2:
            raise ValueError("its polygon has an odd number of coordinates")
        if values.size >= 6:
            polygons.append(values.reshape(-1, 2) * scale)
            if not np.abs(polygons[-1]).max() < 3 * max(width, height):
                raise ValueError(f"its polygon lies far outside the {width}x{height} image")
    return polygons


def _turn_object(item: Annotation, info: ImageInfo) -> None:
    swap, *mirror = orientation_steps(info.orientation)

    def turn(points: np.ndarray) -> np.ndarray:
        points = points[:, ::-1] if swap else points
        return np.where(mirror, np.array(info.upright) - points, points)

    item["bbox"] = np.sort(turn(np.reshape(item["bbox"], (2, 2))), axis=0).ravel().tolist()
    if isinstance(shape := item.get("segmentation"), dict):
        item["segmentation"] = masks.encode(turn_upright(masks.decode(shape), info.orientation))
    elif shape:
        item["segmentation"] = [turn(polygon) for polygon in shape]


def _check_panoptic_files(records: list[Record], task: Task, findings: Findings) -> None:
    def check(record: Record) -> None:
        with findings.blaming(record["source"]):
            if "pan_seg_file_name" not in record:
                raise ValueError("it has no panoptic annotation")
            ids = masks.colors_to_ids(masks.read_segment_colors(record))
            if ids.shape != (record["height"], record["width"]):
                raise ValueError(f"{record['pan_seg_file_name']} differs in size from the image")
            flat = ids.ravel()
            painted = set(flat[np.flatnonzero(np.diff(flat, prepend=-1))].tolist())
            if absent := {item["segment_id"] for item in record["annotations"]} - painted:
                raise ValueError(f"segments {absent} are not in {record['pan_seg_file_name']}")

    with ThreadPoolExecutor(usable_cores()) as pool:
        list(
            pool.map(check, [r for r in records if task == "panoptic" or "pan_seg_file_name" in r])
        )
