"""Hungarian matching of queries to targets, for all decoder layers and images at once."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn

from detr_d2.device import send
from detr_d2.modeling.batch import Targets, to_host
from detr_d2.modeling.boxes import box_cxcywh_to_xyxy, generalized_box_iou
from detr_d2.modeling.class_terms import ClassTerms, class_scores


class LossWeights(NamedTuple):
    """The first three also weight the matching costs."""

    classes: float
    l1: float
    giou: float
    focal: float
    dice: float


class HungarianMatcher(nn.Module):
    """Matching takes up to the cube of an image's objects. So one with more than `crowd_size` of
    them is matched in the last layer alone, and its other layers follow; 0 matches every layer."""

    def __init__(self, class_terms: ClassTerms, weights: LossWeights, crowd_size: int = 0) -> None:
        super().__init__()
        self.class_terms, self.weights, self.crowd_size = class_terms, weights, crowd_size

    @torch.no_grad()
    def forward(self, logits: Tensor, boxes: Tensor, targets: Targets) -> Tensor:
        """logits [L, B, Q, K + 1], boxes [L, B, Q, 4] -> the query of every target, [L, N].

        Targets are in order, image after image. No image may have more targets than queries.
        """
        counts, scores = targets.counts, class_scores(logits)
        is_crowd = [0 < self.crowd_size < count for count in counts]
        # All other images are matched at once, in as many slots as the fullest of them needs.
        slots = max(0 if crowd else count for count, crowd in zip(counts, is_crowd, strict=True))
        parts = [self._costs(scores, boxes, targets.labels[:, :slots], targets.boxes[:, :slots])]
        for image in np.flatnonzero(is_crowd).tolist():
            predicted = scores[-1:, image, None], boxes[-1:, image, None]
            own = (one[image, None, : counts[image]] for one in (targets.labels, targets.boxes))
            parts.append(self._costs(*predicted, *own))
        usual, *crowds = (costs.numpy() for costs in to_host(parts))

        queries = []
        for image, count in enumerate(counts):
            costs = crowds.pop(0)[:, 0] if is_crowd[image] else usual[:, image, :count]
            matches = np.stack([linear_sum_assignment(layer)[1] for layer in costs])
            queries.append(np.broadcast_to(matches, (len(logits), count)))
        return send(torch.from_numpy(np.concatenate(queries, axis=1)), logits.device)

    def _costs(self, scores: Tensor, boxes: Tensor, labels: Tensor, true_boxes: Tensor) -> Tensor:
        """scores [L, B, Q, K], boxes [L, B, Q, 4] and targets [B, T, ...] -> [L, B, T, Q]"""
        num_layers, _, num_queries, _ = scores.shape
        labels = labels[None, :, :, None].expand(num_layers, -1, -1, num_queries)
        pred_boxes, target_boxes = boxes[:, :, None], true_boxes[None, :, :, None]
        pred_corners, target_corners = map(box_cxcywh_to_xyxy, (pred_boxes, target_boxes))

        cost_class = self.class_terms.cost(scores.transpose(2, 3).gather(2, labels))
        cost_bbox = (pred_boxes - target_boxes).abs().sum(-1)
        cost_giou = -generalized_box_iou(pred_corners, target_corners)
        weights = self.weights
        costs = weights.classes * cost_class + weights.l1 * cost_bbox + weights.giou * cost_giou
        # Non-finite outputs match arbitrarily. Their loss is non-finite, and the step is skipped.
        return costs.nan_to_num(0.0, 0.0, 0.0)
