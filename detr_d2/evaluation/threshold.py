"""Choosing the threshold and the calibration on validation."""

from typing import NamedTuple

import numpy as np

from detr_d2.modeling.calibration import Calibration

# A few images can put the best F1 at any score. On sets of a fair size it lies between these.
CAUTIOUS_THRESHOLDS = (0.3, 0.5)


class Judged(NamedTuple):
    """The detections of a set at an IoU of 0.5, without duplicates, by their raw scores."""

    scores: np.ndarray  # [N]
    correct: np.ndarray  # [N]
    objects: int
    on_negatives: np.ndarray  # [M], the scores in the photos of --negatives
    negative_weight: float  # many negatives count as much as the labelled images, and no more


def choose_threshold(judged: Judged, has_enough: bool) -> tuple[float, Calibration]:
    """The raw score with the best F1, and the calibration. Too few labels give cautious ones."""
    alarms = len(judged.on_negatives)
    scores = np.append(judged.scores, judged.on_negatives)
    correct = np.append(judged.correct, np.zeros(alarms, bool))
    weights = np.append(np.ones(len(judged.scores)), np.full(alarms, judged.negative_weight))
    threshold, _ = best_f1(scores, correct, judged.objects, weights)
    if has_enough:
        return threshold, Calibration.fit(scores, correct, weights)
    lowest, highest = CAUTIOUS_THRESHOLDS
    if judged.on_negatives.max(initial=0) >= highest:  # there is a reason to go higher
        highest = 1
    return float(np.clip(threshold, lowest, highest)), Calibration()


def best_f1(
    scores: np.ndarray, correct: np.ndarray, objects: int, weights: np.ndarray | float = 1.0
) -> tuple[float, float]:
    """The threshold with the best F1, halfway to the next lower score, and that F1."""
    if not correct.any():
        return 0.5, 0.0
    order = np.argsort(-scores, kind="stable")
    shown = np.broadcast_to(weights, scores.shape)[order].cumsum()
    scores, lower = scores[order], np.append(scores[order][1:], 0.0)
    f1 = 2 * correct[order].cumsum() / (shown + objects)
    best = int(np.where(scores > lower, f1, -1).argmax())  # no threshold parts equal scores
    return float(scores[best] + lower[best]) / 2, float(f1[best])
