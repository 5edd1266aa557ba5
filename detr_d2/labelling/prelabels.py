"""A model's detections as labels for a person to correct."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np

from detr_d2.data import masks
from detr_d2.data.datasets.model_labels import Origin
from detr_d2.data.datasets.records import Annotation, Category, Record
from detr_d2.data.datasets.shapes import corners_of, sized_box
from detr_d2.data.datasets.writing import UNFINISHED, check_output, write_dataset
from detr_d2.inference.batching import batches
from detr_d2.inference.coco_results import Entry, class_indices, output_entries
from detr_d2.inference.files import detect_files
from detr_d2.inference.inputs import read_input_photos
from detr_d2.inference.predictor import Predictor
from detr_d2.progress import tracked

_SPECK = 0.02  # of a mask's area: smaller parts are dropped, and smaller holes filled
_TOLERANCE = 0.01  # of the root of its area: how far a polygon may stray from the mask


def predict_dataset(
    predictor: Predictor,
    weights: str,
    patterns: Sequence[str],
    output: Path,
    format_name: str,
    resume: bool,
) -> None:
    """`detr-d2 predict --format`. Until the end, the detections are kept hidden in `output`."""
    check_output(output, format_name)
    photos = read_input_photos(patterns)
    files = [photo["file_name"] for photo in photos]
    found = detect_files(predictor, files, output / f"{UNFINISHED}predictions", resume)
    records = [
        prelabelled(photo, found[photo["file_name"]], predictor.classes)
        for photo in photos
        if photo["file_name"] in found
    ]
    write_dataset(output, format_name, things(predictor.classes), {"": records}, origin(weights))
    print(
        f"{sum(len(record['annotations']) for record in records)} detections in {len(records)} "
        f"images at a threshold of {predictor.threshold:.2f}. See {output}."
    )


def detect(
    predictor: Predictor, photos: Sequence[Record], threshold: float | None = None
) -> Iterator[list[Entry]]:
    shown = tracked(photos, "Predicting", len(photos), "image")
    for batch in batches(shown, predictor.batch_size, lambda one: one["width"] * one["height"]):
        samples = [predictor.prepare(predictor.read(photo["file_name"])) for photo in batch]
        for output in predictor.run(samples, threshold=threshold, rle_masks=True):
            entries = output_entries(output, predictor.classes)
            yield [entry for entry in entries if entry.get("isthing", True)]


def origin(weights: str) -> Origin:
    return Origin(f"pre-labels by {weights}, for a person to correct", awaits_correction=True)


def things(classes: Sequence[Category]) -> list[Category]:
    return [category for category in classes if category.is_thing]


def prelabelled(photo: Record, entries: Sequence[Entry], classes: Sequence[Category]) -> Record:
    """Its labels are indices into `things(classes)`."""
    entries = [e for e in entries if e.get("isthing", True) and min(e["bbox"][2:]) > 0]
    annotations: list[Annotation] = []
    for entry, label in zip(entries, class_indices(entries, things(classes)), strict=True):
        item = sized_box(label, entry["bbox"])
        item["score"] = round(entry["score"], 4)
        if "segmentation" in entry:
            item["segmentation"] = outline(entry["segmentation"]) or [corners_of(item["bbox"])]
            # Most tools show the polygon alone, and a box that differs would never be corrected.
            item["bbox"] = masks.bounds(item["segmentation"])
            item["area"] = masks.area(item["segmentation"])
        annotations.append(item)
    return photo | {"annotations": annotations, "is_predicted": True}


def outline(rle: masks.Rle) -> list[np.ndarray]:
    """A polygon [points, 2] for each part of a mask, with few enough points to edit by hand."""
    if not (area := masks.area(rle)):
        return []
    patch, left, top = masks.decode_patch(rle)
    # The margin joins all that is outside, so that only holes are left apart.
    mask = np.pad(np.ascontiguousarray(patch), 1)
    _, gaps, gap_stats, _ = cv2.connectedComponentsWithStats(1 - mask, connectivity=4)
    is_filled = gap_stats[:, cv2.CC_STAT_AREA] < _SPECK * area
    is_filled[gaps[0, 0]] = False
    _, parts, stats, _ = cv2.connectedComponentsWithStats(mask | is_filled[gaps.astype(np.intp)])
    sizes = stats[1:, cv2.CC_STAT_AREA]  # the first is the ground
    polygons = []
    for part in 1 + np.flatnonzero(sizes >= min(_SPECK * area, sizes.max())):
        exact = masks.to_one_polygon(masks.encode(parts == part))
        tolerance = max(0.75, _TOLERANCE * area**0.5)
        simple = cv2.approxPolyDP(exact.astype(np.float32), tolerance, closed=True)[:, 0]
        polygons.append((simple if len(simple) > 3 else exact) + np.array([left - 1.0, top - 1.0]))
    return polygons
