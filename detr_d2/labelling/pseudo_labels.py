"""From unlabeled images to records that train like any others."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from detectron2.config import CfgNode
from torch import Tensor

from detr_d2.checkpoint.teacher import load_teacher
from detr_d2.data.datasets.loading import Records
from detr_d2.data.datasets.records import Annotation, Record
from detr_d2.data.samplers import class_covering_images
from detr_d2.labelling.detections import ImageObjects, find_objects
from detr_d2.labelling.label_spreading import spread_classes
from detr_d2.modeling.meta_arch import Detr

# Finding neighbours takes the square of the objects, so these bound each graph.
_FOUND_OBJECTS, _KNOWN_OBJECTS, _KNOWN_IMAGES = 16384, 8192, 1024
_SURE = 0.5  # objects above this count, however crowded that makes the images


def label_images(
    cfg: CfgNode, model: Detr, labelled: Records, unlabeled: Records, images: np.ndarray
) -> list[Record]:
    """A record for each of the unlabeled `images` in which the model finds something."""
    teacher = model.network.teacher
    if teacher is None and cfg.MODEL.TEACHER.WEIGHTS:
        teacher = load_teacher(cfg)
    examples = class_covering_images(labelled, cfg.SEED, _KNOWN_IMAGES, _KNOWN_OBJECTS)
    known = find_objects(cfg, model, labelled, examples, teacher)
    usual = labelled.counts.mean()
    pseudo_labels = []
    # An object takes up to 12 KB, so crowded images are searched a graph's worth at a time.
    for part in np.array_split(images, max(1, math.ceil(usual * len(images) / _FOUND_OBJECTS))):
        found = _surest(find_objects(cfg, model, unlabeled, part, teacher), usual * len(part))
        pseudo_labels += [
            _record(unlabeled[objects.image], objects, classes)
            for group in _groups(found)
            for objects, classes in zip(group, spread_classes(group, known), strict=True)
        ]
    return pseudo_labels


def _surest(found: Sequence[ImageObjects], expected: float) -> list[ImageObjects]:
    """Scores differ in scale between datasets, so the labels say how many objects to believe."""
    scores = sorted((score for one in found for score in one.objectness.tolist()), reverse=True)
    lowest = min(scores[round(expected)], _SURE) if round(expected) < len(scores) else 0.0
    return [kept for one in found if len((kept := one.above(lowest)).boxes)]


def _groups(found: Sequence[ImageObjects]) -> Iterator[Sequence[ImageObjects]]:
    """Interleaved, as files are often sorted by class or by scene."""
    count = -(-sum(len(one.boxes) for one in found) // _FOUND_OBJECTS)
    return (found[start::count] for start in range(count))


def _record(photo: Record, objects: ImageObjects, classes: Tensor) -> Record:
    annotations = [
        Annotation(bbox=box, category_id=label, iscrowd=0)
        for box, label in zip(objects.boxes.tolist(), classes.argmax(1).tolist(), strict=True)
    ]
    for annotation, rle in zip(annotations, objects.masks, strict=False):
        annotation["segmentation"] = rle
    height, width = objects.size
    return photo | {"height": height, "width": width, "annotations": annotations}
