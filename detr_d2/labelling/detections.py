"""What a detector sees in a set of images: objects, their likely classes, and their features."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from torch import Tensor
from torchvision.ops import box_convert, nms

from detr_d2.data import masks
from detr_d2.data.build import Batch
from detr_d2.data.datasets.loading import Records
from detr_d2.data.gathering import gather_over_images
from detr_d2.device import autocast, training_dtype
from detr_d2.modeling.batch import StepTotals, pad_images, sample_shape
from detr_d2.modeling.heads.region_classifier import box_core
from detr_d2.modeling.heads.region_projection import pool_levels
from detr_d2.modeling.mask_upsampling import upsample_rle
from detr_d2.modeling.meta_arch import Detr
from detr_d2.modeling.network import NetworkOutput
from detr_d2.modeling.postprocessing import decode_boxes
from detr_d2.modeling.teacher import Teacher, embed_with_tokens

_SAME_OBJECT = 0.5  # IoU above which two boxes are one object, whatever their classes


class ImageObjects(NamedTuple):
    """The N objects of one image, the surest first, on the host."""

    image: int
    size: tuple[int, int]  # height and width as the model saw it; boxes and masks refer to that
    boxes: Tensor  # [N, 4], corners
    objectness: Tensor  # [N]
    classes: Tensor  # [N, K], probabilities
    features: Tensor  # [N, 2D], region embeddings: the teacher's, or else the backbone's
    masks: list[masks.Rle]

    def above(self, objectness: float) -> "ImageObjects":
        count = int((self.objectness >= objectness).sum())
        return ImageObjects._make([self.image, self.size, *(values[:count] for values in self[2:])])


@torch.no_grad()
def find_objects(
    cfg: CfgNode, model: Detr, records: Records, images: np.ndarray, teacher: Teacher | None = None
) -> list[ImageObjects]:
    """An image's labelled objects or, if it has none, detected ones. Every rank gets them all."""
    find = partial(_objects_in_batch, cfg, model, teacher)
    return gather_over_images(cfg, records, images, "Labelling", find)


def _objects_in_batch(
    cfg: CfgNode, model: Detr, teacher: Teacher | None, samples: Batch
) -> Iterator[tuple[int, ImageObjects]]:
    canvas = StepTotals.of([sample_shape(sample) for sample in samples]).canvas
    pixels, padding = pad_images(samples, canvas, model.device)
    with autocast(model.device, training_dtype(cfg)):
        output = model.network(pixels, padding)
        tokens = teacher(pixels) if teacher else ()
    for place, sample in enumerate(samples):
        labels = sample["instances"].to(model.device)
        if len(labels):
            boxes, objectness = labels.gt_boxes.tensor, torch.ones(len(labels))
            rles: list[masks.Rle] = []
            classes = F.one_hot(labels.gt_classes, output.logits.shape[-1] - 1).float()
        else:
            boxes, objectness, classes, rles = _detect(cfg, model, output, place, labels.image_size)
        if len(boxes):
            features = _embed(output, tokens, place, boxes, labels.image_size)
            on_host = boxes.cpu(), objectness.cpu(), classes.cpu(), features.half().cpu()
            yield sample["index"], ImageObjects(sample["index"], labels.image_size, *on_host, rles)


def _detect(
    cfg: CfgNode, model: Detr, output: NetworkOutput, place: int, size: tuple[int, int]
) -> tuple[Tensor, Tensor, Tensor, list[masks.Rle]]:
    logits, boxes = output.logits[-1, place], decode_boxes(output.boxes[-1, place], *size)
    # An object counts however unsure its class is, or the student would learn it as background.
    objectness = 1 - logits.softmax(-1)[:, -1]
    queries = nms(boxes, objectness, _SAME_OBJECT)
    queries = queries[objectness[queries] >= cfg.SELF_TRAINING.THRESHOLD]
    rles = []
    if output.masks is not None:
        with autocast(model.device, training_dtype(cfg)):
            mask_logits = model.mask_logits(output, place, queries, size)
        rles = upsample_rle(mask_logits, size, model.mask_threshold).rles
    return boxes[queries], objectness[queries], logits[queries, :-1].softmax(-1), rles


def _embed(
    output: NetworkOutput,
    tokens: Sequence[Tensor],
    place: int,
    corners: Tensor,
    size: tuple[int, int],
) -> Tensor:
    """Region embeddings [N, 2D] of boxes [N, 4] in the pixels of the batch's image at `place`."""
    height, width = size
    boxes = box_convert(corners / corners.new_tensor([width, height] * 2), "xyxy", "cxcywh")[None]
    boxes = box_core(boxes)
    if tokens:
        patches, cls_token = (one[place, None] for one in tokens)
        return embed_with_tokens(patches, cls_token, boxes)[0]
    regions, context = pool_levels([level[place, None] for level in output.features], boxes)
    return torch.cat([regions, context.expand_as(regions)], dim=2)[0]
