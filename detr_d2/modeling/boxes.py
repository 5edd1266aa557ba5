"""Box arithmetic that broadcasts over leading dimensions.

torchvision's versions index with masks or assert on values, and each of those waits for the GPU.
"""

import torch
from torch import Tensor


def box_cxcywh_to_xyxy(boxes: Tensor) -> Tensor:
    centres, halves = boxes[..., :2], boxes[..., 2:] / 2
    return torch.cat([centres - halves, centres + halves], dim=-1)


def cell_centres(features: Tensor, axis: int) -> tuple[Tensor, int]:
    """The centres of the columns (axis 0) or rows of [B, C, h, w], in cells, and their number."""
    count = features.shape[3 - axis]
    return torch.arange(count, device=features.device) + 0.5, count


def box_iou(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """The IoU of corner boxes, and the area of their union."""
    ax0, ay0, ax1, ay1 = first.unbind(-1)
    bx0, by0, bx1, by1 = second.unbind(-1)
    width = (torch.minimum(ax1, bx1) - torch.maximum(ax0, bx0)).clamp(min=0)
    height = (torch.minimum(ay1, by1) - torch.maximum(ay0, by0)).clamp(min=0)
    intersection = width * height
    areas = (ax1 - ax0) * (ay1 - ay0) + (bx1 - bx0) * (by1 - by0)
    union = (areas - intersection).clamp(min=1e-12)
    return intersection / union, union


def generalized_box_iou(first: Tensor, second: Tensor) -> Tensor:
    return iou_and_giou(first, second)[1]


def iou_and_giou(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    iou, union = box_iou(first, second)
    ax0, ay0, ax1, ay1 = first.unbind(-1)
    bx0, by0, bx1, by1 = second.unbind(-1)
    hull_width = torch.maximum(ax1, bx1) - torch.minimum(ax0, bx0)
    hull_height = torch.maximum(ay1, by1) - torch.minimum(ay0, by0)
    return iou, iou - 1 + union / (hull_width * hull_height).clamp(min=1e-12)
