import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from detr_d2.modeling.calibration import Calibration


def overconfident(rng, count):
    scores = rng.uniform(0.05, 1, count)
    odds = (scores / (1 - scores)) ** 0.5 / 2
    return scores, rng.random(count) < odds / (1 + odds)


def test_nine_in_ten_are_right_at_nine_tenths_on_other_detections():
    rng = np.random.default_rng(0)
    calibration = Calibration.fit(*overconfident(rng, 3000), np.ones(3000))
    scores, correct = overconfident(rng, 200_000)
    assert correct[abs(scores - 0.9) < 0.03].mean() < 0.7
    calibrated = calibration(torch.tensor(scores)).numpy()
    for level in (0.2, 0.5, 0.9):
        assert correct[abs(calibrated - level) < 0.03].mean() == pytest.approx(level, abs=0.04)


def test_a_few_right_detections_make_no_certainty_and_none_change_nothing():
    scores, weights = np.linspace(0.6, 0.9, 8), np.ones(8)
    assert 0.8 < Calibration.fit(scores, np.ones(8, bool), weights).of(0.75) < 0.95
    assert Calibration.fit(scores, np.zeros(8, bool), weights) == Calibration()


@given(st.lists(st.tuples(st.floats(0, 1), st.booleans()), min_size=1, max_size=20))
def test_any_fit_keeps_the_ranking_and_can_be_undone(detections):
    scores, correct = map(np.array, zip(*detections, strict=True))
    calibration = Calibration.fit(scores, correct, np.ones(len(scores)))
    assert 0 == calibration.of(0) < calibration.of(0.4) < calibration.of(0.6) < 1
    assert calibration.raw(calibration.of(0.5)) == pytest.approx(0.5)
