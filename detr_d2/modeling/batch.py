"""Detectron2's list of samples as padded tensors on the device, and the way back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from detectron2.structures import BitMasks, Instances, PolygonMasks
from torch import Tensor
from torchvision.ops import box_convert

from detr_d2.device import send
from detr_d2.errors import UserError

Sample = dict[str, Any]


class StepTotals(NamedTuple):
    """Facts about a whole optimizer step, so that its parts add up to one big batch.

    Counts are per part: the step's total, divided by ranks times accumulation passes.
    """

    images: float
    objects: float
    parts: int
    canvas: tuple[int, int]

    @classmethod
    def of(cls, shapes: Sequence[tuple[int, int, int]], parts: int = 1) -> "StepTotals":
        heights, widths, objects = zip(*shapes, strict=True)
        return cls(len(shapes) / parts, sum(objects) / parts, parts, (max(heights), max(widths)))

    @property
    def num_boxes(self) -> float:
        """What box and mask losses are divided by. A step counts as at least one object."""
        return max(self.objects, 1 / self.parts)


def sample_shape(sample: Sample) -> tuple[int, int, int]:
    """Height, width and number of objects."""
    _, height, width = sample["image"].shape
    return height, width, len(sample.get("instances", ()))


@dataclass
class Targets:
    counts: list[int]
    labels: Tensor  # [B, T]
    boxes: Tensor  # [B, T, 4], (cx, cy, w, h) normalized by the unpadded image


def pad_images(
    samples: Sequence[Sample], canvas: tuple[int, int], device: torch.device
) -> tuple[Tensor, Tensor | None]:
    """Images [B, 3, H, W], channels last, and where they are padded [B, H, W], if anywhere."""
    images = [sample["image"] for sample in samples]
    batch = torch.zeros(len(images), *canvas, 3, dtype=images[0].dtype, device=device)
    batch = batch.permute(0, 3, 1, 2)
    for slot, image in zip(batch, images, strict=True):
        slot[:, : image.shape[1], : image.shape[2]] = send(image, device)
    if all(image.shape[1:] == canvas for image in images):
        return batch, None
    sizes = send(torch.tensor([image.shape[1:] for image in images]), device)
    below = torch.arange(canvas[0], device=device) >= sizes[:, :1]
    beside = torch.arange(canvas[1], device=device) >= sizes[:, 1:]
    return batch, below[:, :, None] | beside[:, None, :]


def pad_targets(samples: Sequence[Sample], num_classes: int, device: torch.device) -> Targets:
    if not all("instances" in sample for sample in samples):
        raise UserError(
            "A training sample has no `instances`. Detectron2's DatasetMapper makes them only "
            "from a dataset's `annotations`; detr_d2.DetrTrainer also reads panoptic PNGs."
        )
    counts = [len(sample["instances"]) for sample in samples]
    labels = torch.zeros(len(samples), max(counts), dtype=torch.long)
    boxes = torch.zeros(len(samples), max(counts), 4)
    for index, sample in enumerate(samples):
        instances = sample["instances"]
        height, width = instances.image_size
        labels[index, : len(instances)] = instances.gt_classes
        normalized = instances.gt_boxes.tensor / torch.tensor([width, height, width, height])
        boxes[index, : len(instances)] = box_convert(normalized, "xyxy", "cxcywh")
    is_unknown = (labels < 0) | (labels >= num_classes)  # K would train as "no object"
    if is_unknown.any():
        raise UserError(
            f"An object has the class {int(labels[is_unknown][0])}, but the model's are 0 to "
            f"{num_classes - 1}. Check MODEL.DETR.NUM_CLASSES and the dataset's category ids."
        )
    return Targets(counts, send(labels, device), send(boxes, device))


def pad_masks(
    samples: Sequence[Sample], canvas: tuple[int, int], device: torch.device
) -> tuple[Tensor, Tensor]:
    """The masks [M, H, W] of the objects that have one, and their indices [M] among all N."""
    labelled = [sample["instances"] for sample in samples]
    has_mask = [one.has("gt_masks") for one in labelled for _ in range(len(one))]
    masked = [one for one in labelled if one.has("gt_masks") and len(one)]
    masks = torch.zeros(sum(has_mask), *canvas, dtype=torch.bool, device=device)
    start = 0
    for instances in masked:
        height, width = instances.image_size
        masks[start : start + len(instances), :height, :width] = send(bitmasks(instances), device)
        start += len(instances)
    indices = torch.tensor(has_mask, dtype=torch.bool).nonzero()[:, 0]
    return masks, send(indices, device)


def bitmasks(instances: Instances) -> Tensor:
    masks = instances.gt_masks
    if isinstance(masks, PolygonMasks):
        masks = BitMasks.from_polygon_masks(masks, *instances.image_size)
    return masks if isinstance(masks, Tensor) else masks.tensor


def to_host(tensors: list[Tensor]) -> list[Tensor]:
    """Tensors of one dtype, with one wait for the device."""
    if all(tensor.is_cpu for tensor in tensors):
        return tensors
    joined = torch.cat([tensor.flatten() for tensor in tensors]).cpu()
    parts = joined.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
