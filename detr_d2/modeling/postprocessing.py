"""The one decoder of the network's outputs. It is tensor-only, so that export can trace it."""

from typing import NamedTuple

import torch
from torch import Tensor

from detr_d2.modeling.boxes import box_cxcywh_to_xyxy
from detr_d2.modeling.class_terms import ClassTerms


class Detections(NamedTuple):
    """As many detections as there are queries, the best first."""

    scores: Tensor  # [..., Q]
    labels: Tensor  # [..., Q]
    boxes: Tensor  # [..., Q, 4], corners in pixels
    queries: Tensor  # [..., Q], the query that each comes from


def decode_boxes(boxes: Tensor, height: int, width: int) -> Tensor:
    """Normalized (cx, cy, w, h) -> corners in pixels, clipped to the image. Both are [..., 4]."""
    x0, y0, x1, y1 = box_cxcywh_to_xyxy(boxes).clamp(0, 1).unbind(-1)
    return torch.stack([x0 * width, y0 * height, x1 * width, y1 * height], dim=-1)


def decode_detections(
    logits: Tensor, boxes: Tensor, class_terms: ClassTerms, height: int, width: int
) -> Detections:
    """One decoder layer's logits [..., Q, K + 1] and boxes [..., Q, 4], for images of that size."""
    scores, queries, labels = class_terms.rank(logits)
    ranked_boxes = boxes.gather(-2, queries[..., None].expand_as(boxes))
    return Detections(scores, labels, decode_boxes(ranked_boxes, height, width), queries)
