"""The set loss on classes and boxes, and the losses on masks."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detr_d2.device import send
from detr_d2.errors import UserError
from detr_d2.modeling.batch import StepTotals, Targets
from detr_d2.modeling.boxes import box_cxcywh_to_xyxy, iou_and_giou
from detr_d2.modeling.class_terms import ClassTerms
from detr_d2.modeling.matcher import HungarianMatcher, LossWeights
from detr_d2.optimization.cuda_graphs import call_graphed


class SetLoss(NamedTuple):
    """The three terms are weighted and have one entry a decoder layer."""

    classes: Tensor  # [L]
    l1: Tensor  # [L]
    giou: Tensor  # [L]
    worst_query: Tensor  # [B], the largest loss of any one query in the last layer
    images: Tensor  # [N], the image of each target
    queries: Tensor  # [L, N], the query matched to each target


class SetCriterion(nn.Module):
    def __init__(
        self, matcher: HungarianMatcher, class_terms: ClassTerms, weights: LossWeights
    ) -> None:
        super().__init__()
        self.matcher, self.class_terms, self.weights = matcher, class_terms, weights

    def forward(
        self, logits: Tensor, boxes: Tensor, targets: Targets, totals: StepTotals
    ) -> SetLoss:
        """logits [L, B, Q, K + 1] and boxes [L, B, Q, 4], in fp32."""
        num_layers, _, num_queries, num_logits = logits.shape
        if max(targets.counts) > num_queries:
            raise UserError(
                f"An image has {max(targets.counts)} objects, but there are {num_queries} queries. "
                "Raise MODEL.DETR.NUM_OBJECT_QUERIES."
            )
        is_target = torch.arange(targets.labels.shape[1]) < torch.tensor(targets.counts)[:, None]
        images, slots = send(is_target.nonzero().T.contiguous(), logits.device)
        layers = torch.arange(num_layers, device=logits.device)[:, None]
        target_labels, target_boxes = targets.labels[images, slots], targets.boxes[images, slots]
        # A target for every query, so that the losses have one shape whatever the object count.
        query_labels = torch.full(logits.shape[:3], num_logits - 1, device=logits.device)
        query_boxes = torch.full_like(boxes, 0.5)

        queries = self.matcher(logits, boxes, targets)
        query_labels[layers, images, queries] = target_labels
        query_boxes[layers, images, queries] = target_boxes
        classes, l1, giou, worst_query = call_graphed(
            self, self._sum_losses, logits, boxes, query_labels, query_boxes
        )
        return SetLoss(
            classes=classes / self.class_terms.normalizer(totals, num_queries),
            l1=l1 / totals.num_boxes,
            giou=giou / totals.num_boxes,
            worst_query=worst_query,
            images=images,
            queries=queries,
        )

    def _sum_losses(
        self, logits: Tensor, boxes: Tensor, labels: Tensor, target_boxes: Tensor
    ) -> tuple[Tensor, ...]:
        """labels [L, B, Q] are K where unmatched. Returns three sums [L], and `worst_query`."""
        is_matched = labels < logits.shape[-1] - 1
        iou, giou = iou_and_giou(box_cxcywh_to_xyxy(boxes), box_cxcywh_to_xyxy(target_boxes))
        matched_iou = iou.detach() * is_matched
        class_losses = self.weights.classes * self.class_terms.losses(logits, labels, matched_iou)
        l1_losses = self.weights.l1 * (boxes - target_boxes).abs().sum(-1) * is_matched
        giou_losses = self.weights.giou * (1 - giou) * is_matched
        losses = torch.stack([class_losses, l1_losses, giou_losses])  # [3, L, B, Q]
        return *losses.sum((2, 3)), losses.detach()[:, -1].sum(0).amax(1)


def mask_losses(logits: Tensor, masks: Tensor, totals: StepTotals) -> tuple[Tensor, Tensor]:
    """Sigmoid focal loss and dice loss of logits [N, h, w], enlarged to the masks [N, H, W]."""
    logits = F.interpolate(logits[:, None], masks.shape[1:], mode="bilinear")
    focal, dice = focal_and_dice(logits, masks)
    return focal.sum() / totals.num_boxes, dice.sum() / totals.num_boxes


def focal_and_dice(logits: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
    """Both losses [N] of logits [N, ...] at the same points as the masks."""
    logits, targets = logits.flatten(1), masks.flatten(1).float()
    # With the sign flipped on the object, these are the logits of being wrong. This takes half
    # the passes over the pixels that the textbook form does.
    error_logits = logits * (1 - 2 * targets)
    errors = error_logits.sigmoid()
    alpha = 0.75 - 0.5 * targets
    focal = (alpha * errors.square() * F.softplus(error_logits)).mean(1)
    area, false_negatives = targets.sum(1), (errors * targets).sum(1)
    true_positives, false_positives = area - false_negatives, errors.sum(1) - false_negatives
    dice = 1 - (2 * true_positives + 1) / (true_positives + false_positives + area + 1)
    return focal, dice
