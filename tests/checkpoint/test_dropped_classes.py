import logging

import pytest

from detr_d2.checkpoint.loading import load_weights
from detr_d2.checkpoint.weights import read_weights
from tests.tiny import TINY, run, tiny_model


def test_training_on_names_the_classes_that_it_drops(trained, scenes, tmp_path, capsys):
    weights = trained("boxes") / "model_best.pth"
    settings = {"MODEL.WEIGHTS": weights, "SOLVER.MAX_ITER": 1, "DATASETS.KEEP_CLASSES": "['disc']"}
    run("train", "--data", scenes, TINY | settings, OUTPUT_DIR=tmp_path)
    assert "drops them: square, triangle. To keep them" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("is_own", "class_count", "levels"),
    [(True, 3, []), (True, 2, [logging.WARNING]), (False, 2, [logging.INFO])],
)
def test_only_our_own_checkpoints_warn(trained, caplog, is_own, class_count, levels):
    weights = read_weights(str(trained("boxes") / "model_best.pth"))
    if not is_own:
        weights.description = {}
    model = tiny_model({"MODEL.DETR.NUM_CLASSES": class_count})
    with caplog.at_level(logging.INFO, "detr_d2"):
        load_weights(model, [weights], weights.classes[:class_count])
    assert [r.levelno for r in caplog.records if "drops them: triangle" in r.getMessage()] == levels
