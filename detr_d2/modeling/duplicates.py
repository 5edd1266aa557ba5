"""One detection an object: non-maximum suppression within each class and across classes."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import batched_nms, nms

from detr_d2.modeling.boxes import box_iou

_LOWEST_IOU = 0.5
_USUAL_SHARE, _MARGIN = 0.99, 0.1  # the other labels may be slips, such as a box drawn twice
_LONGEST_CHAIN = 8


class DuplicateLimits(NamedTuple):
    """The IoU with a better detection above which a box shows the same object. 1 keeps all."""

    same_class: float = 0.7
    any_class: float = 0.7

    @classmethod
    def fit(cls, images: Iterable[tuple[Tensor, Tensor]]) -> Self:
        """Just above how much labelled objects overlap, by corners [N, 4] and classes [N]."""
        within, across = [], []
        for boxes, labels in images:
            if len(boxes):
                ious = box_iou(boxes[:, None], boxes)[0].fill_diagonal_(0)
                is_same = labels[:, None] == labels
                within += (ious * is_same).amax(1).tolist()
                across += (ious * ~is_same).amax(1).tolist()
        same, other = (
            float(np.clip(np.quantile(ious, _USUAL_SHARE) + _MARGIN, _LOWEST_IOU, 1))
            for ious in (within, across)
        )
        return cls(same, max(same, other))

    def keep(self, boxes: Tensor, scores: Tensor, labels: Tensor) -> Tensor:
        """The indices of the detections that are no duplicates, the best first."""
        boxes, scores = boxes.float(), scores.float()
        kept = nms(boxes, scores, self.any_class)
        if self.same_class < self.any_class:
            kept = kept[batched_nms(boxes[kept], scores[kept], labels[kept], self.same_class)]
        return kept

    def keep_mask(self, boxes: Tensor, labels: Tensor) -> Tensor:
        """`keep` in fixed shapes, for export: [B, Q, 4] and [B, Q], the best first -> [B, Q]."""
        ious = box_iou(boxes[:, :, None], boxes[:, None])[0].triu(1)  # [B, Q, Q]
        is_same = labels[:, :, None] == labels[:, None]
        kept = torch.ones_like(boxes[..., 0])
        for suppresses in (ious > self.any_class, (ious > self.same_class) & is_same):
            candidates = kept
            # A suppressed box suppresses no other. Each pass settles one more link of such a chain.
            for _ in range(_LONGEST_CHAIN):
                kept = candidates * (1 - (kept[:, :, None] * suppresses).amax(1))
        return kept > 0
