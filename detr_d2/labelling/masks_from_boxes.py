"""Model-labelled masks for a dataset of boxes, kept image by image so that a run can go on."""

import hashlib
import json
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from detr_d2.data import masks
from detr_d2.data.datasets.records import Annotation, Record
from detr_d2.data.datasets.shapes import corners_of
from detr_d2.data.datasets.writing import UNFINISHED
from detr_d2.data.images import read_image
from detr_d2.device import choose_device
from detr_d2.files import read_json, write_json
from detr_d2.labelling.sam import Sam
from detr_d2.progress import tracked

logger = logging.getLogger(__name__)


def add_masks(records: Sequence[Record], weights: str, device: str, output: Path) -> int:
    """Gives a mask to each object that has only a box, and returns how many those are.

    Finished images wait in `output`, hidden, until `write_dataset` has filled it.
    """
    jobs = [
        (record, boxed, output / f"{UNFINISHED}masks" / _file_name(record, boxed, weights))
        for record in records
        if (boxed := [item for item in record["annotations"] if _needs_mask(item)])
    ]
    waiting = [(record, boxed, file) for record, boxed, file in jobs if not file.exists()]
    if finished := len(jobs) - len(waiting):
        logger.info("Going on after %d finished images.", finished)
    if waiting:
        sam = Sam(weights, torch.device(choose_device(device)))
        logger.info("Segmenting %d images. If it stops, the same command goes on.", len(waiting))
        for record, boxed, file in tracked(waiting, "Segmenting", len(waiting), "image"):
            boxes = np.array([item["bbox"] for item in boxed], float)
            write_json(file, sam.segment(read_image(record["file_name"]), boxes))

    empty = 0
    for _, boxed, file in jobs:
        for item, rle in zip(boxed, read_json(file), strict=True):
            is_empty = not masks.area(rle)
            item["segmentation"] = [corners_of(item["bbox"])] if is_empty else rle
            item["area"] = masks.area(item["segmentation"])
            empty += is_empty
    if empty:
        logger.info("SAM found nothing in %d boxes, which became their own masks.", empty)
    return sum(len(boxed) for _, boxed, _ in jobs)


def _needs_mask(item: Annotation) -> bool:
    return not (item["iscrowd"] or "segmentation" in item or "segment_id" in item)


def _file_name(record: Record, boxed: list[Annotation], weights: str) -> str:
    """Another photo, box or model gives another name, so nothing stale is ever read."""
    question = json.dumps([weights, [item["bbox"] for item in boxed]]).encode()
    return f"{hashlib.sha256(record['fingerprint'] + question).hexdigest()[:32]}.json"
