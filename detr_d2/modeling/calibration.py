"""From a detector's raw scores to the chance that a detection is right, by Platt scaling."""

import math
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import expit, logit
from torch import Tensor

_EPSILON = 1e-7
_LOWEST_FITTED = 0.05  # the many detections below it would decide the fit, and nobody uses them
_PRIOR = 0.1  # pulls a fit on few detections towards the raw scores
_SLOPES = (0.2, 5.0)


class Calibration(NamedTuple):
    """A rising line between logits, so the ranking stays. The default changes nothing."""

    slope: float = 1.0
    intercept: float = 0.0

    def __call__(self, scores: Tensor) -> Tensor:
        if self == Calibration():
            return scores
        return (self.slope * scores.logit(_EPSILON) + self.intercept).sigmoid()

    def of(self, score: float) -> float:
        return float(self(torch.tensor(score, dtype=torch.float64))) if score else 0.0

    def raw(self, score: float) -> float:
        """The raw score that is calibrated to this one."""
        return Calibration(1 / self.slope, -self.intercept / self.slope).of(score)

    @classmethod
    def fit(cls, scores: np.ndarray, correct: np.ndarray, weights: np.ndarray) -> Self:
        """Each is [detections]."""
        is_fitted = scores >= _LOWEST_FITTED
        correct, weights = correct[is_fitted], weights[is_fitted]
        if not correct.any():
            return cls()
        inputs = logit(scores[is_fitted].clip(max=1 - _EPSILON))
        # Platt's targets: a few detections that are all right do not make a certainty.
        right, wrong = weights[correct].sum(), weights[~correct].sum()
        targets = np.where(correct, (right + 1) / (right + 2), 1 / (wrong + 2))

        def loss_and_gradient(line: np.ndarray) -> tuple[float, np.ndarray]:
            logits, change = line[0] * inputs + line[1], line - cls()
            loss = weights @ (np.logaddexp(0, logits) - targets * logits)
            errors = weights * (expit(logits) - targets)
            gradient = np.array([errors @ inputs, errors.sum()])
            return loss + _PRIOR * change @ change, gradient + 2 * _PRIOR * change

        bounds = [_SLOPES, (-math.inf, math.inf)]
        return cls(*minimize(loss_and_gradient, cls(), jac=True, bounds=bounds).x.tolist())
