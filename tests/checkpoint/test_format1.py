"""The files in format1/ were written by the release that had that format. Never write them anew."""

import shutil
from pathlib import Path

import pytest
import torch

import detr_d2
from detr_d2.files import read_json
from tests.tiny import refusal, run, saved

FILES = Path(__file__).with_name("format1")
EXPECTED = read_json(FILES / "expected.json")


@pytest.mark.parametrize("case", EXPECTED["predictions"])
def test_predictions_are_what_they_were(case):
    weights, photo = case.split()
    found = detr_d2.Predictor(FILES / weights, threshold=0, device="cpu")(FILES / photo)[
        "instances"
    ]
    expected = EXPECTED["predictions"][case]
    assert found.pred_classes.tolist() == expected["classes"]
    assert found.scores.tolist() == pytest.approx(expected["scores"], abs=1e-5)
    torch.testing.assert_close(
        found.pred_boxes.tensor, torch.tensor(expected["boxes"]), atol=1e-3, rtol=0
    )
    if "areas" in expected:
        assert found.pred_masks.sum((1, 2)).tolist() == pytest.approx(expected["areas"], abs=3)


@pytest.mark.parametrize(
    ("stage", "command", "result", "unbroken"),
    [
        ("detr", ["train", "--data"], "model_final.pth", "boxes.pth"),
        ("simclr", ["pretrain", "--images"], "backbone.pth", "backbone.pth"),
    ],
)
def test_a_resumed_run_ends_where_the_unbroken_one_did(stage, command, result, unbroken, tmp_path):
    shutil.copy(FILES / f"{stage}_0000002.pth", tmp_path / "model_0000002.pth")
    run(*command, FILES / "data", "--resume", EXPECTED[command[0]], OUTPUT_DIR=tmp_path)
    assert "Steps 4 to 6" in (tmp_path / "log.txt").read_text()
    ended, expected = saved(tmp_path / result)["model"], saved(FILES / unbroken)["model"]
    start = saved(FILES / f"{stage}_0000002.pth")["model"]

    def distance(tensors):
        return sum(
            (tensors.get(k, tensors.get(f"backbone.{k}")) - v).norm() for k, v in expected.items()
        )

    assert distance(ended) < 0.05 * distance(start)


def test_resuming_on_other_labels_is_still_refused(scenes, tmp_path, capsys):
    shutil.copy(FILES / "detr_0000002.pth", tmp_path / "model_0000002.pth")
    command = ["train", "--data", scenes / "train", "--resume", EXPECTED["train"]]
    assert "labels or classes have changed" in refusal(capsys, *command, OUTPUT_DIR=tmp_path)


def test_evaluation_keeps_to_the_images_that_it_held_out(tmp_path):
    detr_d2.evaluate(FILES / "boxes.pth", FILES / "data", output=tmp_path)
    found = read_json(tmp_path / "inference/coco_instances_results.json")
    assert sorted({entry["image_id"] for entry in found}) == EXPECTED["held_out"]


def test_a_new_run_from_it_validates_on_nothing_that_it_trained_on(tmp_path):
    settings = EXPECTED["train"] | {"MODEL.WEIGHTS": FILES / "boxes.pth", "SOLVER.MAX_ITER": 1}
    run("train", "--data", FILES / "data", settings, OUTPUT_DIR=tmp_path)
    found = read_json(tmp_path / "inference/coco_instances_results.json")
    assert sorted({entry["image_id"] for entry in found}) == EXPECTED["held_out"]


def test_the_backbone_loads_whole(tmp_path):
    still = {"MODEL.WEIGHTS": FILES / "backbone.pth", "SOLVER.BACKBONE_MULTIPLIER": 0}
    run("train", "--data", FILES / "data", EXPECTED["train"], still, OUTPUT_DIR=tmp_path)
    detector = saved(tmp_path / "model_final.pth")["model"]
    for name, tensor in saved(FILES / "backbone.pth")["model"].items():
        assert torch.equal(detector[f"network.backbone.{name}"], tensor)
