"""Lower scores for boxes that are unlike every labelled object.

A detector that has only seen photos of its objects fires on whatever stands out in other photos.
The features of its own objects lie near a few principal components, and those of others do not.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detr_d2.modeling.heads.region_classifier import RegionClassifier
from detr_d2.modeling.heads.region_projection import pool_levels

_COMPONENTS = 64
_FOLDS = 3
# A box loses logits for the log of its residual, from this far above a labelled object's.
_ONSET, _STEEPNESS = 0.2, 4.0
_UNTOUCHED = 0.7  # the least share of labelled objects that lose nothing
_MOST = 3.0  # so that a sure detection survives a change of light or camera
_NEGATIVES_GAIN = 3.0  # on the log of the chance that a box is unlike those in negatives
_EPSILON = 1e-4


class Regions(NamedTuple):
    features: Tensor  # [..., C], of unit length
    log_sides: Tensor  # [...], in feature cells


def describe_regions(levels: Sequence[Tensor], states: Tensor, boxes: Tensor) -> Regions:
    """levels [B, C, h, w], the decoder's states [B, Q, D] and their normalized boxes [B, Q, 4]."""
    parts = pool_levels(levels, boxes)[0], states.float()
    features = torch.cat([F.normalize(part, dim=2) for part in parts], dim=2) * 0.5**0.5
    cells = boxes[..., 2] * levels[0].shape[3] * boxes[..., 3] * levels[0].shape[2]
    return Regions(features, cells.clamp(min=_EPSILON).log() / 2)


class NoveltyFilter(nn.Module):
    """It reads what the network has computed anyway. Until it is fitted, it changes nothing."""

    mean: Tensor
    components: Tensor
    usual: Tensor  # the log residual of each class's objects, at the middle of `log_sides`
    log_sides: Tensor  # the least and the most
    side_slope: Tensor  # small boxes hold few cells, and their features vary more
    negatives_weight: Tensor  # with the bias, the logit that a box is one of theirs
    negatives_bias: Tensor
    negatives_gain: Tensor  # 0 without negatives

    def __init__(self, channels: int, classes: int) -> None:
        super().__init__()
        shapes = {"mean": [channels], "components": [_COMPONENTS, channels], "usual": [classes]}
        shapes |= {"negatives_weight": [1, channels], "negatives_bias": [1], "negatives_gain": [1]}
        for name, shape in (shapes | {"log_sides": [2], "side_slope": [1]}).items():
            self.register_buffer(name, torch.zeros(shape))

    def forward(self, logits: Tensor, regions: Regions) -> Tensor:
        """Logits [..., K + 1], with more for "no object" where the region is novel."""
        with torch.autocast(logits.device.type, enabled=False):
            classes, no_object = logits[..., :-1], logits[..., -1]
            usual = classes.softmax(-1) @ self.usual + self.side_slope * self._sides(regions)
            novelty = _log_residuals(regions.features, self.mean, self.components) - usual
            penalty = (_STEEPNESS * (novelty - _ONSET)).clamp(0.0, _MOST)
            likeness = F.linear(regions.features, self.negatives_weight, self.negatives_bias)
            penalty = penalty + self.negatives_gain * F.softplus(likeness[..., 0])
            return torch.cat([classes, (no_object + penalty)[..., None]], dim=-1)

    def clear(self) -> None:
        for buffer in self.buffers():
            buffer.zero_()

    @torch.no_grad()
    def fit(self, regions: Regions, labels: Tensor, images: Tensor) -> None:
        """The regions [N] of labelled objects, their classes [N], and their images [N]."""
        features, counts = regions.features, labels.bincount(minlength=len(self.usual))
        weights = 1 / counts[labels]  # a rare class is no stranger
        # What is usual is measured on images that had no part in the components.
        folds = images.unique(return_inverse=True)[1] % _FOLDS
        residuals = torch.empty_like(weights)
        for is_held in (folds == fold for fold in range(_FOLDS)):
            subspace = _principal_components(features[~is_held], weights[~is_held])
            residuals[is_held] = _log_residuals(features[is_held], *subspace)
        mean, components = _principal_components(features, weights)
        self.clear()
        self.mean.copy_(mean)
        self.components[: len(components)] = components
        self.log_sides.copy_(torch.stack(regions.log_sides.aminmax()))

        # A ridge regression, so that a class of few objects stays near the others.
        inputs = torch.cat([self._sides(regions)[:, None], F.one_hot(labels, len(counts))], dim=1)
        centred = inputs - inputs.mean(0)
        ridge = centred.T @ centred + torch.eye(inputs.shape[1], device=inputs.device)
        effects = torch.linalg.solve(ridge, centred.T @ residuals)
        usual = residuals.mean() - inputs.mean(0) @ effects + effects[1:]
        # Where labelled objects vary more than the onset allows for, it moves up.
        excess = (residuals - residuals.mean() - centred @ effects).quantile(_UNTOUCHED)
        usual += (excess - _ONSET).clamp(min=0)
        self.usual.copy_(usual.where(counts > 0, 0))  # a class without examples is never novel
        self.side_slope.copy_(effects[:1])

    @torch.no_grad()
    def fit_negatives(self, features: Tensor, is_negative: Tensor, images: Tensor) -> None:
        """After `fit`: a logistic regression that tells boxes [N] in negatives from objects."""
        regression = RegionClassifier(features.shape[1] // 2, 2).to(features.device)
        regression.fit(features, is_negative.long(), images, torch.ones_like(features[0]))
        self.negatives_weight.copy_(regression.weight.diff(dim=0))
        self.negatives_bias.copy_(regression.bias.diff())
        self.negatives_gain.fill_(_NEGATIVES_GAIN)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """A model is whole without it, so a run that began without one can be resumed."""
        super()._load_from_state_dict(self.state_dict(prefix=prefix) | state, prefix, *rest)

    def _sides(self, regions: Regions) -> Tensor:
        least, most = self.log_sides[0], self.log_sides[1]
        return regions.log_sides.maximum(least).minimum(most) - (least + most) / 2


def _principal_components(features: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The mean [C] of weighted features [N, C], and their main directions [at most N / 2, C]."""
    mean = weights @ features / weights.sum()
    rows = (features - mean) * weights.sqrt()[:, None]
    variances, mixes = torch.linalg.eigh((rows @ rows.T).double())  # N is far below C
    is_main = variances > _EPSILON * variances[-1]
    is_main[: len(rows) - min(_COMPONENTS, len(rows) // 2)] = False
    return mean, F.normalize(mixes[:, is_main].T.float() @ rows)


def _log_residuals(features: Tensor, mean: Tensor, components: Tensor) -> Tensor:
    centred = features - mean
    residuals = centred.square().sum(-1) - F.linear(centred, components).square().sum(-1)
    return residuals.clamp(min=_EPSILON).log()
