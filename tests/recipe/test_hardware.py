import pytest
import torch

from detr_d2 import Predictor
from detr_d2.config.loading import load_config
from detr_d2.data.datasets.loading import Records
from detr_d2.recipe import hardware
from tests.tiny import TINY, run, saved


@pytest.mark.parametrize(
    ("gigabytes", "images", "size", "given", "batch", "rate"),
    [
        (0, 1000, 320, {}, 4, 1e-4),
        (16, 1000, 320, {}, 16, 2e-4),
        (16, 1000, 800, {}, 4, 1e-4),
        (16, 1000, 800, {"SOLVER.ACCUMULATE": 4}, 4, 1e-4),
        (80, 1000, 800, {}, 16, 2e-4),
        (80, 40, 320, {}, 8, 2**0.5 * 1e-4),
        (80, 1000, 320, {"SOLVER.IMS_PER_BATCH": 4}, 4, 1e-4),
        (80, 1000, 320, {"SOLVER.BASE_LR": 5e-5}, 16, 5e-5),
    ],
)
def test_batch_and_rate_follow_the_card(monkeypatch, gigabytes, images, size, given, batch, rate):
    monkeypatch.setattr(hardware, "card_memory", lambda _: gigabytes * 2**30)
    shape = {"INPUT.MIN_SIZE_TRAIN": size, "MODEL.RESNETS.RES5_DILATION": 1}
    cfg = load_config("detr_r50_finetune", shape | given)
    hardware.plan_batch(cfg, Records([{"width": 30, "height": 20, "annotations": []}] * images))
    assert (batch, pytest.approx(rate)) == (cfg.SOLVER.IMS_PER_BATCH, cfg.SOLVER.BASE_LR)


def test_each_of_eight_processes_gets_an_image(monkeypatch):
    monkeypatch.setattr(hardware.comm, "get_world_size", lambda: 8)
    monkeypatch.setattr(hardware.comm, "all_gather", lambda own: [own] * 8)
    shape = {"INPUT.MIN_SIZE_TRAIN": 800, "MODEL.RESNETS.RES5_DILATION": 1}
    cfg = load_config("detr_r50_finetune", shape)
    hardware.plan_batch(cfg, Records([{"width": 30, "height": 20, "annotations": []}] * 10))
    assert cfg.SOLVER.IMS_PER_BATCH == 8


def test_a_run_from_a_large_card_keeps_its_batch_and_rate_elsewhere(scenes, tmp_path, monkeypatch):
    settings = {key: value for key, value in TINY.items() if key != "SOLVER.IMS_PER_BATCH"}
    monkeypatch.setattr(hardware, "_LEAST_BATCHES_AN_EPOCH", 1)
    for steps, memory in [(1, 80 * 2**30), (2, 0)]:
        monkeypatch.setattr(hardware, "card_memory", lambda _, memory=memory: memory)
        length = {"SOLVER.MAX_ITER": steps, "DATASETS.TEST": ()}
        run("train", "--resume", "--data", scenes, settings | length, OUTPUT_DIR=tmp_path)
    config = saved(tmp_path / "model_0000001.pth")["training"]["config"]
    assert config["SOLVER.IMS_PER_BATCH"] == 8
    assert config["SOLVER.BASE_LR"] == pytest.approx(2**0.5 * 1e-4)


def test_a_model_predicts_in_16_bits_only_if_it_was_validated_so(trained, scenes, tmp_path):
    assert Predictor(trained("boxes") / "model_final.pth").cfg.TEST.PRECISION == "fp32"
    amp = {"SOLVER.AMP.ENABLED": True, "SOLVER.AMP.PRECISION": "bf16", "SOLVER.MAX_ITER": 1}
    run("train", "--data", scenes, TINY | amp, OUTPUT_DIR=tmp_path)
    weights = tmp_path / "model_final.pth"
    assert Predictor(weights).cfg.TEST.PRECISION == "auto"  # this machine's own format
    assert Predictor(weights, precision="fp32").cfg.TEST.PRECISION == "fp32"
    assert (
        Predictor(weights)(min(scenes.glob("val/*.jpg")))["instances"].scores.dtype == torch.float
    )
