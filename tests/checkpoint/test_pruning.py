import torch

from detr_d2 import Predictor
from tests.tiny import TINY, refusal, run, saved

SMALL = "--config-file", "detr_r50_small_finetune"


def test_a_small_model_starts_from_a_deep_one_and_describes_itself(trained, scenes, tmp_path):
    deep = trained("boxes") / "model_final.pth"
    settings = TINY | {"MODEL.DETR.DEC_LAYERS": 1, "SOLVER.MAX_ITER": 1, "SOLVER.BASE_LR": 0}
    settings |= {"MODEL.DETR.RESNET_BLOCKS": (2, 2, 3, 2)}
    run("train", *SMALL, "--data", scenes, settings, {"MODEL.WEIGHTS": deep}, OUTPUT_DIR=tmp_path)
    before, after = saved(deep)["model"], saved(tmp_path / "model_final.pth")["model"]
    for name in ("backbone.res5.1.conv1.weight", "transformer.decoder.0.linear1.weight"):
        assert torch.equal(after[f"network.{name}"], before[f"network.{name}"])
    network = Predictor(tmp_path / "model_final.pth").model.network
    assert [len(stage) for stage in network.backbone.stages] == [2, 2, 3, 2]
    assert len(network.transformer.decoder) == 1


def test_a_frozen_detector_is_not_pruned(trained, scenes, tmp_path, capsys):
    frozen = {"MODEL.DETR.FROZEN_WEIGHTS": trained("boxes") / "model_final.pth"}
    settings = TINY | frozen | {"MODEL.MASK_ON": True, "OUTPUT_DIR": tmp_path}
    assert "cannot be pruned" in refusal(capsys, "train", *SMALL, "--data", scenes, settings)


def test_layers_are_never_dropped_unasked(trained, scenes, tmp_path, capsys):
    deep = TINY | {"MODEL.WEIGHTS": trained("boxes") / "model_final.pth", "OUTPUT_DIR": tmp_path}
    for key, value in {"DEC_LAYERS": 1, "RESNET_BLOCKS": (2, 2, 3, 2)}.items():
        message = refusal(capsys, "train", "--data", scenes, deep | {f"MODEL.DETR.{key}": value})
        assert key in message or "has no place in the model" in message
