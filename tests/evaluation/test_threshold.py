import numpy as np
import pytest

from detr_d2.evaluation.threshold import Judged, best_f1, choose_threshold
from detr_d2.modeling.calibration import Calibration


def judged(on_negatives=(), weight=1.0):
    scores, correct = np.array([0.9, 0.8, 0.6, 0.2]), np.array([1, 1, 1, 0], bool)
    return Judged(scores, correct, 3, np.array(on_negatives), weight)


def test_the_threshold_has_the_best_f1():
    scores, correct = np.array([0.2, 0.9, 0.8, 0.6, 0.4]), np.array([0, 1, 0, 1, 0], bool)
    assert best_f1(scores, correct, objects=2) == pytest.approx((0.5, 0.8))


def test_false_alarms_in_negatives_raise_the_threshold_and_lower_the_scores():
    threshold, calibration = choose_threshold(judged(), True)
    raised, doubtful = choose_threshold(judged([0.7] * 3), True)
    assert (threshold, raised) == pytest.approx((0.4, 0.75))
    assert doubtful.of(0.7) < 0.5 < calibration.of(0.7)
    assert choose_threshold(judged([0.7] * 3, weight=0.1), True)[0] == threshold


def test_few_labels_give_a_cautious_threshold_unless_negatives_ask_for_more():
    sure = judged()._replace(correct=np.array([1, 0, 0, 0], bool))
    assert choose_threshold(sure, False) == (0.5, Calibration())
    assert choose_threshold(judged([0.7] * 3), False)[0] == pytest.approx(0.75)
