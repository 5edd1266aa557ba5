import json
import logging
import os
import shutil

import pytest
import torch
import torch.nn.functional as F
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.layers import ShapeSpec
from detectron2.modeling import build_resnet_backbone
from transformers import Dinov2Model

from detr_d2 import Predictor
from detr_d2.checkpoint.teacher import load_teacher, read_architecture
from detr_d2.data.datasets.loading import Records
from detr_d2.data.samplers import class_covering_images
from detr_d2.data.scenes import write_scenes
from detr_d2.engine.train_loop import StepTrainer
from detr_d2.errors import UserError
from detr_d2.modeling.heads.region_classifier import RegionClassifier
from detr_d2.modeling.heads.region_head import pool_boxes
from detr_d2.modeling.teacher import plain_architecture
from detr_d2.pretraining.distillation import Distillation
from detr_d2.pretraining.views import DRAWS, Views
from tests.tiny import SIMCLR, TINY, finish, refusal, run, saved, start, tiny_config

KEPT = "--config-file", "detr_r50_teacher_finetune"


@pytest.fixture
def cfg(teacher):
    folder = str(teacher["MODEL.TEACHER.WEIGHTS"])
    described = {"MODEL.TEACHER.ARCHITECTURE": json.dumps(read_architecture(folder))}
    return tiny_config(teacher | {"MODEL.TEACHER.WEIGHTS": folder} | described)


@pytest.fixture(scope="module")
def pretraining(trained, scenes, teacher):
    weights = {"MODEL.WEIGHTS": trained("boxes") / "model_final.pth"}
    return "--images", scenes / "train", SIMCLR | teacher | weights


@pytest.fixture(scope="module")
def distilled(pretraining, tmp_path_factory):
    run("pretrain", *pretraining, OUTPUT_DIR=(folder := tmp_path_factory.mktemp("distilled")))
    return folder


def test_the_teacher_computes_what_transformers_does(cfg):
    images = torch.rand(2, 3, 48, 48) * 255
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]
    reference = Dinov2Model.from_pretrained(cfg.MODEL.TEACHER.WEIGHTS)
    tokens = reference((images / 255 - mean) / std).last_hidden_state
    cfg.INPUT.FORMAT = "BGR"
    patches, cls_token = load_teacher(cfg)(images.flip(1))
    torch.testing.assert_close(cls_token, tokens[:, 0], atol=1e-4, rtol=0)
    torch.testing.assert_close(patches[:, :, 1, 2], tokens[:, 1 + 6 + 2], atol=1e-4, rtol=0)


def test_a_teachers_config_cannot_ask_for_code():
    asking = {"auto_map": {"AutoModel": "own.Model"}, "_attn_implementation": "someone/kernel"}
    assert plain_architecture({"model_type": "dinov2"} | asking) == {"model_type": "dinov2"}
    with pytest.raises(UserError, match="must be dinov2"):
        plain_architecture({"model_type": "own"})


def test_targets_are_of_what_a_cropped_and_mirrored_view_shows(cfg):
    photos = F.interpolate(torch.rand(16, 3, 3, 3) * 255, 96, mode="bilinear")
    views, aspects, draws = Views(64, 0.3, 0, 0, 0), torch.full((16,), 1.5), torch.rand(16, DRAWS)
    distillation = Distillation(cfg, [4])
    distillation.teacher_targets = lambda photos, _, boxes: pool_boxes(photos, boxes)
    distillation.target_mean, distillation.target_std = torch.zeros(1), torch.ones(1)
    targets = distillation.targets(photos, [], views.crops(aspects, draws))
    shown = pool_boxes(views(photos, aspects, draws), distillation.regions.expand(16, -1, -1))
    torch.testing.assert_close(targets, shown, atol=1, rtol=0)


def test_the_solved_projection_predicts_standardised_targets(cfg):
    regions, context = 3 + torch.randn(500, 4, 6), torch.randn(500, 1, 6)
    halves = [regions @ torch.randn(6, 16), (9 * context @ torch.randn(6, 16)).expand(-1, 4, -1)]
    distillation = Distillation(cfg, [6])
    distillation.solve(regions, context, targets := torch.cat(halves, dim=2))
    wanted = ((targets - distillation.target_mean) / distillation.target_std).chunk(2, dim=2)
    solved = distillation.projection.region(regions), distillation.projection.context(context)
    for ours, theirs in zip(solved, wanted, strict=True):
        assert theirs.square().mean() == pytest.approx(1, abs=1e-3)
        assert (ours - theirs).square().mean() < 0.5


def test_the_backbone_loads_whole_into_stock_detectron2_and_the_teacher_is_in_no_file(
    distilled, cfg, caplog
):
    cfg.MODEL.RESNETS.OUT_FEATURES = ["res5"]
    resnet = build_resnet_backbone(cfg, ShapeSpec(channels=3))
    with caplog.at_level(logging.WARNING):
        DetectionCheckpointer(resnet).load(str(distilled / "backbone.pth"))
    assert not caplog.text
    assert not any("vit" in name for name in saved(max(distilled.glob("model_0*.pth")))["model"])
    assert "variance explained" in (distilled / "report.html").read_text()
    last = json.loads((distilled / "metrics.json").read_text().splitlines()[-1])
    assert last["teacher_r2"] > 0 and last["loss_drift"] > 0


def test_resuming_is_exact_without_the_cached_tokens(pretraining, distilled, tmp_path, monkeypatch):
    step = StepTrainer.run_step

    def interrupted(trainer):
        if trainer.iter == 1:
            os.kill(os.getpid(), 15)
        step(trainer)

    monkeypatch.setattr(StepTrainer, "run_step", interrupted)
    with pytest.raises(SystemExit):
        run("pretrain", *pretraining, OUTPUT_DIR=tmp_path)
    run("pretrain", "--resume", *pretraining, OUTPUT_DIR=tmp_path)
    whole, resumed = (saved(folder / "backbone.pth") for folder in (distilled, tmp_path))
    for part in ("model", "projection"):
        torch.testing.assert_close(whole[part], resumed[part], atol=0, rtol=0)


def test_two_ranks_solve_for_the_projection_that_one_does(pretraining, tmp_path):
    still = {"SOLVER.BASE_LR": 0, "SOLVER.MAX_ITER": 2}
    run("pretrain", *pretraining, still, OUTPUT_DIR=tmp_path / "one")
    ranks = "pretrain/simclr.py", "--num-gpus", 2
    finish(start(*ranks, *pretraining, still, OUTPUT_DIR=tmp_path / "two"))
    one, two = (saved(tmp_path / name / "backbone.pth")["projection"] for name in ("one", "two"))
    torch.testing.assert_close(one, two, atol=0.02, rtol=0.02)


def test_fine_tuning_keeps_a_frozen_branch_and_fits_the_classifier_on_model_labels_too(
    distilled, scenes, teacher, tmp_path, monkeypatch
):
    fitted, fit = [], RegionClassifier.fit

    def watched(classifier, embeddings, labels, images, scale):
        fitted.append(len(images.unique()))
        fit(classifier, embeddings, labels, images, scale)

    monkeypatch.setattr(RegionClassifier, "fit", watched)
    write_scenes(tmp_path / "more", 4, seed=7, size=(64, 96), labels=False)
    settings = {"SELF_TRAINING.START": 0.3, "SELF_TRAINING.THRESHOLD": 0, "SELF_TRAINING.SHARE": 1}
    settings |= teacher | {"MODEL.WEIGHTS": distilled / "backbone.pth"}
    data = "--data", scenes, "--unlabeled", tmp_path / "more"
    run("train", *data, TINY | settings, OUTPUT_DIR=tmp_path / "run")
    assert fitted[0] == 12 and fitted[-1] > 12
    model = saved(tmp_path / "run/model_best.pth")["model"]
    for name, tensor in saved(distilled / "backbone.pth")["projection"].items():
        assert torch.equal(model[name], tensor)
    pretrained = saved(distilled / "backbone.pth")["model"]
    assert all(
        torch.equal(model[f"network.projection.resnet.{k}"], v) for k, v in pretrained.items()
    )
    assert not all(torch.equal(model[f"network.backbone.{k}"], v) for k, v in pretrained.items())
    run("export", "--weights", tmp_path / "run/model_best.pth", "--output", tmp_path / "model.onnx")

    again = {"MODEL.WEIGHTS": tmp_path / "run/model_best.pth", "TEST.EVALUATIONS": 2}
    fitted.clear()
    run("train", "--data", scenes, TINY | again, OUTPUT_DIR=tmp_path / "again")
    later = saved(tmp_path / "again/model_final.pth")["model"]
    assert all(torch.equal(later[name], model[name]) for name in model if ".projection." in name)
    assert fitted == [12]

    predictor = Predictor(tmp_path / "run/model_best.pth", threshold=0)
    scores = predictor(photo := min(scenes.glob("val/*.jpg")))["instances"].scores
    predictor.model.network.region_classifier = None
    assert not torch.allclose(scores, predictor(photo)["instances"].scores)


def test_a_kept_teacher_predicts_exports_and_trains_on_from_the_checkpoint_alone(
    scenes, teacher, tmp_path, capsys
):
    copy = shutil.copytree(teacher["MODEL.TEACHER.WEIGHTS"], tmp_path / "teacher")
    settings = TINY | teacher | {"MODEL.TEACHER.WEIGHTS": copy}
    run("train", *KEPT, "--data", scenes, settings, OUTPUT_DIR=tmp_path / "run")
    original = Dinov2Model.from_pretrained(copy).state_dict()
    shutil.rmtree(copy)
    network = Predictor(weights := tmp_path / "run/model_best.pth").model.network
    torch.testing.assert_close(network.teacher.vit.state_dict(), original, atol=0, rtol=0)
    assert network.region_classifier.weight.any()
    run("export", "--weights", weights, "--output", tmp_path / "model.onnx")
    assert "of PyTorch at other shapes" in capsys.readouterr().out

    fewer = {"MODEL.WEIGHTS": weights, "DATASETS.KEEP_CLASSES": Predictor(weights).class_names[0]}
    run("train", "--data", scenes, TINY | fewer, OUTPUT_DIR=tmp_path / "again")
    again = Predictor(tmp_path / "again/model_best.pth").model.network
    assert again.teacher is not None and len(again.region_classifier.weight) == 1


@pytest.mark.parametrize(
    ("command", "cure"),
    [(["pretrain"], "simclr_r50_adapt"), (["train", *KEPT], "detr_r50_finetune")],
)
def test_a_missing_teacher_gives_the_way_on_without_it(
    pretraining, scenes, tmp_path, capsys, command, cure
):
    rest = pretraining if command == ["pretrain"] else ("--data", scenes, TINY)
    missing = {"MODEL.TEACHER.WEIGHTS": tmp_path / "nowhere"}
    message = refusal(capsys, *command, *rest, missing, OUTPUT_DIR=tmp_path)
    assert "nowhere" in message and f"--config-file {cure}" in message


def test_the_images_of_a_fit_hold_every_class():
    def record(label):
        box = {"bbox": [0, 0, 5, 5], "category_id": label, "iscrowd": 0}
        return {"file_name": "", "width": 9, "height": 9, "annotations": [box] * 2}

    labels = [0] * 200 + [1, 2]
    records = Records(list(map(record, labels)))
    for limits in ((3, 100), (100, 6)):
        assert sorted(labels[i] for i in class_covering_images(records, 0, *limits)) == [0, 1, 2]
