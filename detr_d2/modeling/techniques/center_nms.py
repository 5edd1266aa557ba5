"""Non-maximum suppression that spares overlapping neighbours whose centres are apart."""

from typing import Any

import numpy as np
import torch
from detectron2.structures import Instances
from torch import nn
from torchvision.ops import box_iou


def center_nms(instances: Instances, iou: float, distance: float) -> Instances:
    """Drop a box if a better one of its class overlaps it above `iou` and has a centre nearer than
    `distance` times the diagonal of the box around both. A distance of 1 is ordinary NMS."""
    order = instances.scores.argsort(descending=True, stable=True)
    boxes, classes = instances.pred_boxes.tensor[order].cpu(), instances.pred_classes[order].cpu()
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    keep = np.ones(len(boxes), dtype=bool)
    for start in range(0, len(boxes), 512):  # in blocks, as tiled images have thousands of boxes
        rows = slice(start, start + 512)
        block = boxes[rows, None]
        hull_ends = torch.maximum(block[..., 2:], boxes[:, 2:])
        hull_starts = torch.minimum(block[..., :2], boxes[:, :2])
        diagonals = (hull_ends - hull_starts).norm(dim=-1)
        near = (centres[rows, None] - centres).norm(dim=-1) < distance * diagonals
        rivals = near & (box_iou(boxes[rows], boxes) > iou) & (classes[rows, None] == classes)
        for index, row in enumerate(rivals.numpy(), start):
            if keep[index]:
                keep[index + 1 :] &= ~row[index + 1 :]
    return instances[order[torch.from_numpy(keep).to(order.device)]]


def add_center_nms(model: nn.Module, iou: float, distance: float, max_detections: int) -> None:
    """Apply it to whatever any Detectron2 detector predicts, and keep the best `max_detections`."""

    def suppress(module: nn.Module, _: Any, outputs: Any) -> None:
        if not module.training:
            for output in outputs:
                output["instances"] = center_nms(output["instances"], iou, distance)[
                    :max_detections
                ]

    model.register_forward_hook(suppress)
