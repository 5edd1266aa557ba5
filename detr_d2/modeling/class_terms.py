"""Two ways to train the class head's logits [..., K + 1], the last of which is "no object".

Each gives a matching cost, a loss, and the detections. Both score by a softmax, so either can start
from weights that were trained with the other.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from detr_d2.modeling.batch import StepTotals


class Ranking(NamedTuple):
    """As many detections as there are queries, the best first: each [..., Q]."""

    scores: Tensor
    queries: Tensor
    labels: Tensor


def class_scores(logits: Tensor) -> Tensor:
    return logits.softmax(-1)[..., :-1]


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return -logits.log_softmax(-1).gather(-1, labels[..., None])[..., 0]


class SoftmaxTerms:
    """The paper's: one class a query, by cross-entropy with a lighter no-object class."""

    def __init__(self, no_object_weight: float) -> None:
        self.no_object_weight = no_object_weight

    def rank(self, logits: Tensor) -> Ranking:
        scores, labels = class_scores(logits).max(-1)
        scores, queries = scores.topk(scores.shape[-1])
        return Ranking(scores, queries, labels.gather(-1, queries))

    def cost(self, scores: Tensor) -> Tensor:
        return -scores

    def losses(self, logits: Tensor, labels: Tensor, iou: Tensor) -> Tensor:
        """labels and iou [L, B, Q] -> [L, B, Q]"""
        losses = _cross_entropy(logits, labels)
        return torch.where(labels == logits.shape[-1] - 1, losses * self.no_object_weight, losses)

    def normalizer(self, totals: StepTotals, queries: int) -> float:
        unmatched = totals.images * queries - totals.objects
        return totals.objects + self.no_object_weight * unmatched


class IouAwareTerms:
    """Whether there is an object, with a target that grows with the box's IoU, and then which.

    Well-placed boxes then outrank loose ones, which is what AP rewards. The target and the focal
    weight of negatives are those of Align-DETR (Cai et al., 2023).
    """

    def rank(self, logits: Tensor) -> Ranking:
        """A clear object's second class can outrank the first class of an empty query."""
        queries, classes = logits.shape[-2], logits.shape[-1] - 1
        scores, pairs = class_scores(logits).flatten(-2).topk(queries)
        return Ranking(scores, pairs // classes, pairs % classes)

    def cost(self, scores: Tensor) -> Tensor:
        as_object = 0.25 * (1 - scores) ** 2 * -(scores + 1e-8).log()
        as_background = 0.75 * scores**2 * -(1 - scores + 1e-8).log()
        return as_object - as_background

    def losses(self, logits: Tensor, labels: Tensor, iou: Tensor) -> Tensor:
        class_logits = logits[..., :-1]
        is_matched = labels < class_logits.shape[-1]
        object_logits = class_logits.logsumexp(-1) - logits[..., -1]
        objectness = object_logits.sigmoid()
        quality = (objectness.detach() ** 0.25 * iou**0.75).clamp(min=0.01)
        object_losses = F.binary_cross_entropy_with_logits(
            object_logits, quality * is_matched, reduction="none"
        )
        class_losses = _cross_entropy(class_logits, labels * is_matched)
        return torch.where(is_matched, object_losses + class_losses, object_losses * objectness**2)

    def normalizer(self, totals: StepTotals, queries: int) -> float:
        return totals.num_boxes


ClassTerms = SoftmaxTerms | IouAwareTerms
