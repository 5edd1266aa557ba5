import shutil

import numpy as np
import pytest
import torch
from detectron2.utils.events import get_event_storage
from PIL import Image

import detr_d2
from detr_d2 import Predictor
from detr_d2.data.scenes import write_scenes
from detr_d2.engine.train_loop import StepTrainer as Trainer
from detr_d2.files import read_json
from tests.tiny import (
    RESNET,
    SIMCLR,
    SIZES,
    TINY,
    edited,
    refusal,
    run,
    saved,
)

ADAM = {"MODEL.DETR.DROPOUT": 0, "SOLVER.WARMUP_ITERS": 0, "SOLVER.STEPS": ()}


@pytest.mark.parametrize(
    ("task", "kinds"),
    [
        ("boxes", ["bbox"]),
        ("masks", ["bbox", "segm"]),
        ("panoptic", ["bbox", "segm", "panoptic_seg"]),
    ],
)
def test_a_run_leaves_its_files_and_eval_only_repeats_its_figures(trained, scenes, task, kinds):
    folder = trained(task)
    results, config = read_json(folder / "results.json"), (folder / "config.yaml").read_text()
    assert list(results) == kinds and "AP-disc" in results["bbox"]
    assert 10 < results["bbox"]["AP"] < 100
    assert "validation_loss" in (folder / "metrics.json").read_text()
    assert list(folder.glob("events.out*")) and (folder / "report.html").exists()
    assert saved(folder / "model_best.pth")["detr_d2"]["classes"][0]["name"] == "disc"
    weights = {"MODEL.WEIGHTS": folder / "model_best.pth", "MODEL.DEVICE": "cpu"}
    run("train", "--eval-only", "--data", scenes, weights, OUTPUT_DIR=folder)
    assert read_json(max(folder.glob("evaluation*")) / "results.json") == results
    assert (folder / "config.yaml").read_text() == config


@pytest.mark.hub
def test_the_default_recipe_learns_new_objects_in_new_places(tmp_path):
    for seed, (split, count) in enumerate({"train": 64, "val": 16}.items()):
        write_scenes(tmp_path / split, count, seed, size=(160, 192))
    short = {"SOLVER.MAX_ITER": 50, "INPUT.MIN_SIZE_TEST": 160, "TEST.EVALUATIONS": 1}
    short |= {"MODEL.RESNETS.RES5_DILATION": 1, "TEST.LOSS_IMAGES": 0, "SEED": 0}
    results = detr_d2.train(tmp_path, output=tmp_path / "run", overrides=short).results
    assert results["bbox"]["AP50"] > 85
    assert read_json(tmp_path / "run/inference/analysis.json")["f1"] > 0.9


def test_two_step_mask_training_leaves_the_detector_as_it_was(trained, scenes, tmp_path):
    boxes = trained("boxes") / "model_final.pth"
    frozen = {"MODEL.MASK_ON": True, "MODEL.DETR.FROZEN_WEIGHTS": boxes}
    unsized = {key: value for key, value in TINY.items() if not key.startswith("INPUT.")}
    run("train", "--data", scenes, unsized, frozen, OUTPUT_DIR=tmp_path)
    assert saved(tmp_path / "model_final.pth")["detr_d2"]["config"]["INPUT.MIN_SIZE_TEST"] == 64
    after = saved(tmp_path / "model_final.pth")["model"]
    assert all(torch.equal(after[name], tensor) for name, tensor in saved(boxes)["model"].items())
    assert "segm" in read_json(tmp_path / "results.json")


@pytest.mark.parametrize(
    "config",
    [
        "COCO-Detection/faster_rcnn_R_50_FPN_1x",
        "COCO-Detection/retinanet_R_50_FPN_1x",
        "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x",
    ],
)
def test_stock_models_train_on_our_backbone_with_the_techniques(trained, scenes, tmp_path, config):
    settings = (
        RESNET
        | SIZES
        | {
            "MODEL.WEIGHTS": trained("boxes") / "model_final.pth",
            "MODEL.FPN.OUT_CHANNELS": 8,
            "MODEL.ROI_BOX_HEAD.FC_DIM": 8,
            "MODEL.ROI_MASK_HEAD.CONV_DIM": 8,
            "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 16,
            "MODEL.FEATURE_ERASING.PROB": 1,
            "MODEL.MAX_POOL_KERNEL": 2,
            "TEST.CENTER_NMS.ENABLED": True,
            "SOLVER.LOSS_WATCH.ENABLED": True,
            "SOLVER.BASE_LR": 1e-4,
        }
    )
    run("train", "--config-file", config, "--data", scenes, settings, OUTPUT_DIR=tmp_path)
    assert (
        "AP-triangle"
        in read_json(tmp_path / "results.json")["segm" if "mask" in config else "bbox"]
    )
    predictor = Predictor(tmp_path / "model_final.pth", threshold=0, device="cpu")
    assert predictor.cfg.INPUT.FORMAT == "RGB"
    assert len(predictor(next(scenes.glob("val/*.jpg")))["instances"]) > 0


def test_queries_grow_or_the_run_stops(scenes, tmp_path, capsys):
    few = TINY | {"MODEL.DETR.NUM_OBJECT_QUERIES": 2, "SOLVER.MAX_ITER": 1, "OUTPUT_DIR": tmp_path}
    message = refusal(capsys, "train", "--data", scenes, few, {"MODEL.DETR.GROW_QUERIES": False})
    assert "annotations.json, image id" in message
    assert "2 queries cannot hold" in refusal(capsys, "train", "--data", scenes, few)
    run("train", "--data", scenes, few, {"MODEL.DETR.GROW_QUERIES": True})
    assert len(saved(tmp_path / "model_final.pth")["model"]["network.query_embed.weight"]) == 50


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"MODEL.DETR.NUM_CLASSES": 4}, "there are 3 classes"),
        ({"SOLVER.ACCUMULATE": 3}, "split evenly"),
        ({"DATASETS.TRAIN": "nothing"}, "neither a path nor a registered dataset"),
    ],
)
def test_mistakes_stop_the_run_before_it_writes(scenes, tmp_path, capsys, overrides, cause):
    assert cause in refusal(capsys, "train", "--data", scenes, TINY, overrides, OUTPUT_DIR=tmp_path)
    assert not (tmp_path / "config.yaml").exists()


def test_a_run_is_neither_overwritten_nor_quietly_changed(trained, scenes, capsys):
    command = ["train", "--data", scenes, TINY, {"OUTPUT_DIR": trained("boxes")}]
    assert "holds another run" in refusal(capsys, *command)
    assert "SEED was 0 and is 5" in refusal(capsys, *command, "--resume", SEED=5)
    other = {"DATASETS.TRAIN": scenes / "val/annotations.json"}
    assert "labels or classes have changed" in refusal(capsys, *command, "--resume", other)


def test_a_file_changes_the_rate_of_a_live_run(scenes, tmp_path, monkeypatch):
    rates, step = [], Trainer.run_step

    def watched(trainer):
        step(trainer)
        rates.append(get_event_storage().latest()["lr"][0])
        (tmp_path / "lr_scale").write_text(["0.5\r\n", "half", "", ""][trainer.iter])

    monkeypatch.setattr(Trainer, "run_step", watched)
    constant = {"SOLVER.LR_SCHEDULER_NAME": "WarmupMultiStepLR", "SOLVER.BASE_LR": 1e-4}
    run("train", "--data", scenes, TINY, ADAM, constant, OUTPUT_DIR=tmp_path)
    assert rates == pytest.approx([1e-4, 5e-5, 5e-5, 1e-4])


def test_thermal_images_keep_their_contrast_under_one_mapping(scenes, tmp_path, monkeypatch):
    data = shutil.copytree(scenes, tmp_path / "data", ignore=shutil.ignore_patterns("panoptic*"))
    for labels in data.glob("*/annotations.json"):
        with edited(labels) as content:
            for image in content["images"]:
                photo = labels.with_name(image["file_name"])
                grey = np.array(Image.open(photo).convert("L"), np.uint16)
                Image.fromarray(51000 + 5 * grey).save(photo.with_suffix(".png"))
                image["file_name"] = photo.with_suffix(".png").name
                photo.unlink()
    spreads, compute = [], Trainer.compute_gradients

    def watched(trainer, samples, totals):
        spreads.append(samples[0].get("image", samples[0].get("squares")).float().std())
        return compute(trainer, samples, totals)

    monkeypatch.setattr(Trainer, "compute_gradients", watched)
    backbone = detr_d2.pretrain(data, config="simclr_r50", output=tmp_path / "a", overrides=SIMCLR)
    done = detr_d2.train(data, weights=backbone.weights, output=tmp_path / "b", overrides=TINY)
    black, white = saved(backbone.weights)["detr_d2"]["config"]["INPUT.PIXEL_RANGE"]
    assert 51000 <= black < white <= 52275 and min(spreads) > 30
    assert tuple(Predictor(done.weights).cfg.INPUT.PIXEL_RANGE) == (black, white)
    assert detr_d2.evaluate(done.weights, data) == done.results
