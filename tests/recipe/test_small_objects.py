import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from detectron2.data import DatasetMapper
from detectron2.data import transforms as T

import detr_d2
from detr_d2.config.loading import load_config
from detr_d2.data.datasets.loading import Records
from detr_d2.data.samplers import SampleIndex
from detr_d2.data.scenes import write_small_objects
from detr_d2.data.tile_records import TILE_FIELD, training_tile
from detr_d2.engine.train_loop import StepTrainer
from detr_d2.export import onnx_model, quantisation
from detr_d2.recipe.from_data import plan_queries
from detr_d2.recipe.small_objects import plan_tiles
from tests.tiny import TINY, refusal, run, saved

SETTINGS = TINY | {"MODEL.MASK_ON": True, "MODEL.DETR.NUM_OBJECT_QUERIES": 4}
SETTINGS |= {"MODEL.DETR.GROW_QUERIES": True}


def photo(width, height, sides, label=0):
    places = np.random.default_rng(0).random((len(sides), 2))
    corners = places * (np.array([width, height]) - np.array(sides)[:, None])
    objects = [
        {"bbox": [x, y, x + side, y + side], "category_id": label, "iscrowd": 0}
        for (x, y), side in zip(corners, sides, strict=True)
    ]
    return {"width": width, "height": height, "annotations": objects, "source": "a"}


def planned(photos, given=None):
    cfg, records = load_config("detr_r50_finetune", given), Records(photos)
    plan_tiles(cfg, records, [], [])
    plan_queries(cfg, records, [])
    return cfg


@pytest.mark.parametrize(
    ("photos", "given", "side", "size"),
    [
        ([photo(3000, 2000, [20] * 25)], {}, 160, 320),
        ([photo(3000, 2000, [20] * 25), photo(900, 600, [20] * 5)], {}, 160, 320),
        ([photo(3000, 2000, [80] * 9), photo(1500, 1000, [40] * 9)], {}, 0.229, 320),
        ([photo(6400, 6400, [3] * 25)], {}, 200, 320),
        ([photo(3000, 2000, [20] * 25)], {"INPUT.MIN_SIZE_TRAIN": 256}, 128, 256),
        ([photo(3000, 2000, [20] * 25)], {"INPUT.TILES.SIDE": 400}, 400, 640),
        ([photo(3000, 2000, [20] * 25)], {"INPUT.TILES.SIDE": 0}, 0, 0),
        ([photo(3000, 2000, [20] * 25)], {"MODEL.PANOPTIC_ON": True}, 0, 0),
        ([photo(3000, 2000, [80] * 25)], {"INPUT.MIN_SIZE_TEST": 640}, 0, 640),
        ([photo(640, 480, [100] * 14 + [30] * 2)], {"INPUT.MIN_SIZE_TEST": 64}, 0, 64),
        ([photo(640, 480, [20] * 4 + [150] * 6)], {}, 0, 0),
    ],
)
def test_tiles_follow_the_objects(photos, given, side, size):
    inputs = planned(photos, given).INPUT
    assert (side, size) == (inputs.TILES.SIDE, inputs.MIN_SIZE_TEST)


def test_a_frozen_detector_keeps_its_tiles():
    cfg = load_config("detr_r50_masks_finetune", {"MODEL.DETR.FROZEN_WEIGHTS": "boxes.pth"})
    own = {"SIDE": 0.4, "OVERLAP": 0.2, "WHOLE_IMAGES": 0.1}
    detector = SimpleNamespace(facts={f"INPUT.TILES.{key}": value for key, value in own.items()})
    plan_tiles(cfg, Records([photo(3000, 2000, [20] * 25)]), [], [detector])
    assert dict(cfg.INPUT.TILES) == own and cfg.INPUT.MOSAIC.PROB == 0


def test_a_crowd_is_counted_by_the_tile():
    cfg = planned([photo(2000, 2000, [40] * 5000)])
    assert 114 <= cfg.INPUT.TILES.SIDE < 229 and cfg.MODEL.DETR.NUM_OBJECT_QUERIES == 100


def test_whole_images_join_in_for_a_large_class_and_show_only_what_can_be_seen():
    small = photo(3000, 2000, [20] * 200)
    assert planned([small]).INPUT.TILES.WHOLE_IMAGES == 0
    both = small | {
        "annotations": small["annotations"] + photo(3000, 2000, [900], 1)["annotations"]
    }
    cfg = planned([both])
    records = [training_tile(cfg, both, SampleIndex(0, 0, 0, seed)) for seed in range(300)]
    wholes = [record for record in records if record[TILE_FIELD] is None]
    assert 30 < len(wholes) < 60 and wholes[0]["annotations"] == both["annotations"][-1:]


@pytest.fixture(scope="module")
def fields(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fields")
    for seed, (name, count) in enumerate({"train": 3, "val": 2, "more": 2}.items()):
        write_small_objects(folder / name, count, seed, (180, 240), objects=8, across=10)
    (folder / "more/annotations.json").unlink()
    shutil.move(folder / "more", unlabeled := tmp_path_factory.mktemp("unlabeled"))
    return folder, unlabeled


@pytest.fixture(scope="module")
def tiled(fields, tmp_path_factory):
    """The folder of a run that chose tiles by itself."""
    folder = tmp_path_factory.mktemp("tiled")
    sizes = {"INPUT.MIN_SIZE_TRAIN": 192, "INPUT.MIN_SIZE_TEST": 192}
    run("train", "--data", fields[0], SETTINGS | sizes, OUTPUT_DIR=folder)
    return folder


def test_all_that_predicts_uses_the_tiles_of_the_checkpoint(fields, tiled, tmp_path):
    weights, image = tiled / "model_final.pth", min(fields[0].glob("val/*.jpg"))
    side = saved(weights)["detr_d2"]["config"]["INPUT.TILES.SIDE"]
    assert 55 < side < 70
    validated = json.loads((tiled / "inference/coco_instances_results.json").read_text())
    detr_d2.evaluate(weights, fields[0], output=tmp_path, overrides={"MODEL.DEVICE": "cpu"})
    evaluated = json.loads(next(tmp_path.rglob("coco_instances_results.json")).read_text())
    assert evaluated == validated and validated[0]["segmentation"]["size"] == [180, 240]

    predictor = detr_d2.Predictor(weights, threshold=0, device="cpu")
    passes = []
    predictor.model.register_forward_pre_hook(lambda _, inputs: passes.extend(inputs[0]))
    found = predictor(image)["instances"]
    assert {one["image"].shape for one in passes} == {(3, 192, 192)} and len(passes) >= 12
    assert found.pred_masks.shape[1:] == (180, 240)
    corners = torch.tensor([entry["bbox"][:2] for entry in validated if entry["image_id"] == 1])
    assert torch.cdist(found.pred_boxes.tensor[:, :2], corners).amin(1).max() < 0.1
    assert (
        len(detr_d2.Predictor(weights, threshold=0, tile=0)(image)["instances"]) <= 4 < len(found)
    )


def test_check_tells_of_the_tiles(fields, tmp_path, capsys):
    sizes = {"INPUT.MIN_SIZE_TRAIN": 192, "INPUT.MIN_SIZE_TEST": 192}
    run("check", fields[0], "--sheet", tmp_path / "sheet.jpg", TINY | sizes)
    assert "4 steps at 192 px on tiles of 59 px" in capsys.readouterr().out


def test_export_carries_the_tiles_and_calibrates_on_them(fields, tiled):
    predictor = detr_d2.Predictor(tiled / "model_final.pth", device="cpu")
    stored = saved(tiled / "model_final.pth")["detr_d2"]["config"]
    tiles = {
        key: stored[f"INPUT.TILES.{key.upper()}"] for key in ("side", "overlap", "whole_images")
    }
    assert json.loads(json.dumps(onnx_model._metadata(predictor)))["tiles"] == tiles
    images = quantisation._resized(predictor, list(map(str, fields[0].glob("val/*.jpg"))), 2)
    assert [image.shape for image in images] == [(192, 192, 3)] * 2


def test_explain_shows_one_tile(fields, tiled, tmp_path, capsys):
    image = min(fields[0].glob("val/*.jpg"))
    command = "explain", "--weights", tiled / "model_final.pth", "--input", image, "--threshold", 0
    run(*command, "--output", tmp_path / "a", "--point", 230, 170)
    assert len(list(tmp_path.glob("a/*.jpg"))) == 2
    apart = "--point", 230, 170, "--point", 5, 5
    assert "too far apart" in refusal(capsys, *command, "--output", tmp_path / "b", *apart)


def test_self_training_and_the_region_classifier_work_on_tiles(
    fields, teacher, tmp_path, monkeypatch
):
    def watched(trainer, samples, totals):
        trained_on.extend(samples)
        return compute(trainer, samples, totals)

    trained_on, compute = [], StepTrainer.compute_gradients
    monkeypatch.setattr(StepTrainer, "compute_gradients", watched)
    rounds = {"SELF_TRAINING.START": 0.3, "SELF_TRAINING.SHARE": 0.5, "SELF_TRAINING.THRESHOLD": 0}
    settings = SETTINGS | teacher | rounds | {"MODEL.TEACHER.KEEP": True, "INPUT.TILES.SIDE": 90}
    data = "--data", fields[0], "--unlabeled", fields[1]
    run("train", *data, settings, {"SOLVER.MAX_ITER": 6}, OUTPUT_DIR=tmp_path)
    assert {one["image"].shape for one in trained_on} == {(3, 64, 64)}
    pseudo_labelled = [one for one in trained_on if "more" in one["file_name"].split("/")]
    assert pseudo_labelled and all(one["instances"].has("gt_masks") for one in pseudo_labelled)
    before = saved(tmp_path / "model_final.pth")["model"]
    run("train", *data, "--resume", settings, {"SOLVER.MAX_ITER": 7}, OUTPUT_DIR=tmp_path)
    assert saved(tmp_path / "model_final.pth")["model"].keys() == before.keys()
    assert len(trained_on) == 28


@pytest.mark.parametrize("is_ours", [True, False])
def test_tiles_are_chosen_only_for_a_mapper_that_cuts_them(fields, tmp_path, is_ours):
    class Trainer(detr_d2.DetrTrainer):
        @classmethod
        def build_mapper(cls, cfg, is_train):
            if not is_ours:
                return DatasetMapper(cfg, is_train)
            extra = [T.RandomBrightness(0.8, 1.2)]
            return detr_d2.DetrDatasetMapper(cfg, is_train, extra_augmentations=extra)

    sizes = {"INPUT.MIN_SIZE_TRAIN": (), "INPUT.MIN_SIZE_TEST": 0}
    places = {"DATASETS.SOURCES": str(fields[0]), "OUTPUT_DIR": str(tmp_path)}
    inputs = Trainer(load_config("detr_r50_finetune", TINY | sizes | places)).cfg.INPUT
    assert (inputs.TILES.SIDE > 0, inputs.MIN_SIZE_TEST == 320) == (is_ours, is_ours)
