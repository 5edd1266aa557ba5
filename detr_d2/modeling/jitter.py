"""Jittered copies of true boxes, which the heads that work inside a box are trained on."""

import zlib
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from detectron2.structures import Instances
from detectron2.utils.events import get_event_storage
from torch import Tensor

from detr_d2.device import send
from detr_d2.modeling.batch import Sample

COPIES = 16  # an image, however many objects it has: a crowd costs no more
_LARGEST_SHIFT = 0.4  # of a side, as a share of the box


class JitteredBoxes(NamedTuple):
    """N is COPIES for each image in turn."""

    images: Tensor  # [N]
    objects: Tensor  # [N], among those of the image
    boxes: Tensor  # [N, 4], corners in pixels
    true_boxes: Tensor  # [N, 4]
    weights: Tensor  # [N], which add up to the number of objects in each image

    def to(self, device: torch.device) -> "JitteredBoxes":
        return JitteredBoxes(*(send(field, device) for field in self))


def jitter_boxes(samples: Sequence[Sample], spread: float) -> JitteredBoxes:
    """On the host. `spread` is the typical shift of a side, as a share of the box."""
    per_image = [_copies(sample["instances"], spread) for sample in samples]
    fields = (torch.from_numpy(np.concatenate(parts)) for parts in zip(*per_image, strict=True))
    return JitteredBoxes(torch.arange(len(samples)).repeat_interleave(COPIES), *fields)


def image_rng(instances: Instances) -> np.random.Generator:
    """Follows from the step and the labels, so that splitting a batch changes no gradient."""
    iteration = 0
    with suppress(AssertionError):  # outside a trainer
        iteration = get_event_storage().iter
    return np.random.default_rng([iteration, zlib.crc32(_corners(instances).tobytes())])


def _copies(instances: Instances, spread: float) -> tuple[np.ndarray, ...]:
    rng, count = image_rng(instances), len(instances)
    # An empty image gets copies of no weight, as DDP waits for a gradient of every parameter.
    corners = _corners(instances) if count else np.array([[0, 0, 1, 1]], np.float32)
    objects = np.resize(rng.permutation(len(corners)), COPIES)
    true_boxes = corners[objects]
    spreads = rng.uniform(0, 2 * spread, (COPIES, 1))  # some copies are all but right
    shifts = (spreads * rng.standard_normal((COPIES, 4))).clip(-_LARGEST_SHIFT, _LARGEST_SHIFT)
    boxes = true_boxes + shifts * np.tile(true_boxes[:, 2:] - true_boxes[:, :2], 2)
    weights = np.full(COPIES, count / COPIES, np.float32)
    return objects, boxes.astype(np.float32), true_boxes, weights


def _corners(instances: Instances) -> np.ndarray:
    return instances.gt_boxes.tensor.cpu().numpy()
