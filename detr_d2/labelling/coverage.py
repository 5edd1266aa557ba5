"""The rule of `select`: take the photo that is most like those which nothing labelled is like yet.

It is greedy facility location on the teacher's features. Each photo asks to be covered, and a
model's detections say how urgently.
"""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

LOWEST_SCORE = 0.1  # of the detections that tell of doubt
_BANDWIDTH = 0.5  # in cosine distance
_NEAR_COPY = 0.95  # cosine of the features as the teacher gives them
_LEAST_WEIGHT = 0.25  # beside a mean of 1; where nothing is detected, the model may be blind


class Detected(NamedTuple):
    scores: Tensor  # [N]
    classes: Tensor  # [N]


class Choice(NamedTuple):
    candidate: int
    stands_for: int  # candidates that no other chosen or labelled photo is more like
    is_near_copy: bool


def photo_weights(detections: Sequence[Detected], class_counts: Tensor) -> Tensor:
    """How much there is to learn from each photo. class_counts [K] are of labelled photos."""
    rarity = (1 + class_counts.float()).rsqrt()
    weights = torch.zeros(len(detections))
    for index, (scores, classes) in enumerate(detections):
        doubt = scores.sqrt() * (1 - scores)  # the faintest detections are mostly of nothing
        # More objects teach more, but take longer to label.
        weights[index] = doubt @ rarity[classes] / max(1, len(scores)) ** 0.5
    return _LEAST_WEIGHT + weights / weights.mean().clamp(min=1e-12)


def choose(
    candidates: Tensor, labelled: Tensor, count: int, weights: Tensor | None = None
) -> list[Choice]:
    """From features [N, D] and [L, D]. The best come first, and near-copies last."""
    total = len(candidates)
    features = torch.cat([candidates, labelled]).float()
    directions = F.normalize(features)
    are_near_copies = directions @ directions[:total].T > _NEAR_COPY  # [N + L, N]
    # A video's many frames of one scene ask for no more than a single photo does.
    demand = 1 / are_near_copies[:total].sum(0).clamp(min=1)
    centred = F.normalize(features - demand @ features[:total] / demand.sum())
    similarity = (centred @ centred[:total].T).sub_(1).div_(_BANDWIDTH).exp_()  # [N + L, N]
    demand = demand if weights is None else demand * weights
    covered = similarity[total:].amax(0) if len(labelled) else torch.zeros(total)
    is_repeat = are_near_copies[total:].any(0)

    def rank(index: int) -> tuple[bool, float, int]:
        gain = (similarity[index] - covered).clamp_(min=0) @ demand
        return bool(is_repeat[index]), -float(gain), index

    # A photo's rank only gets worse, so most of them need not be looked at again.
    queue = sorted(map(rank, range(total)))
    chosen: dict[int, bool] = {}
    while queue and len(chosen) < count:
        best = rank(heapq.heappop(queue)[2])
        if queue and queue[0] < best:
            heapq.heappush(queue, best)
            continue
        was_repeat, _, index = best
        chosen[index] = was_repeat
        covered = torch.maximum(covered, similarity[index])
        is_repeat |= are_near_copies[index]

    nearest = similarity[[*chosen, *range(total, len(features))]].argmax(0)
    sizes = nearest.bincount(minlength=len(chosen)).clamp(min=1).tolist()
    return [Choice(index, sizes[place], chosen[index]) for place, index in enumerate(chosen)]
