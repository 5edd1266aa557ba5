"""Every writer refuses, before its work, to replace an input or a file that is not its output."""

import os
import shutil
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.evaluation import DatasetEvaluator

import detr_d2
from detr_d2.api import make_config
from detr_d2.export.onnx_model import _metadata
from detr_d2.files import read_json, write_json
from detr_d2.inference import video
from detr_d2.overwrite_guard import check_outputs
from tests.tiny import SIMCLR, TINY, edited, refusal, run

USER_CONTENT = b'{"images": [], "annotations": []}'


@pytest.fixture
def weights(trained):
    return trained("boxes") / "model_best.pth"


@pytest.fixture
def photo(scenes):
    return min(scenes.glob("val/*.jpg"))


def read_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def assert_refused(capsys, directory, *words, message="would be lost", **overrides):
    before = read_tree(directory)
    assert message in refusal(capsys, *words, **overrides)
    assert read_tree(directory) == before


def write_user_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(USER_CONTENT)


@pytest.mark.parametrize("flags", [["--eval-only"], []])
def test_labels_named_like_the_results_are_kept(weights, scenes, tmp_path, capsys, flags):
    shutil.copytree(scenes / "val", dataset := tmp_path / "ds")
    (dataset / "annotations.json").rename(dataset / "results.json")
    settings = TINY | {"MODEL.WEIGHTS": weights, "OUTPUT_DIR": dataset}
    assert_refused(capsys, dataset, "train", *flags, "--data", dataset, settings)


@pytest.mark.parametrize(
    "name",
    """config.yaml metrics.json results.json suspected_labels.json report.html last_checkpoint
    latest/results.json latest/annotations.json inference/analysis.json inference/views.json
    inference/panoptic_predictions/a.png inference_2/coco_instances_results.json""".split(),
)
def test_training_keeps_a_users_file_at_any_of_its_names(scenes, tmp_path, capsys, name):
    write_user_file(tmp_path / name)
    for command in (["train", "--data", scenes, TINY], ["pretrain", "--images", scenes, SIMCLR]):
        assert_refused(capsys, tmp_path, *command, message=name, OUTPUT_DIR=tmp_path)


def test_training_keeps_the_config_file_that_it_was_given(scenes, tmp_path, capsys):
    (config := tmp_path / "config.yaml").write_text("SOLVER:\n  MAX_ITER: 2\n")
    command = "train", "--config-file", config, "--data", scenes, TINY
    assert_refused(capsys, tmp_path, *command, OUTPUT_DIR=tmp_path)


def test_training_accepts_the_files_of_default_setup_and_of_an_evaluation(
    weights, scenes, tmp_path
):
    results = detr_d2.evaluate(weights, scenes, output=tmp_path)
    cfg = make_config("detr_r50_finetune", TINY | {"SOLVER.MAX_ITER": 1}, None, tmp_path, scenes)
    (tmp_path / "config.yaml").write_text(cfg.dump())
    (tmp_path / ".partial-notes.txt").write_text("the user's")
    detr_d2.DetrTrainer(cfg).train()
    assert read_json(tmp_path / "results.1.json") == results
    assert (tmp_path / ".partial-notes.txt").exists()


def test_resuming_keeps_a_users_model(trained, scenes, tmp_path, capsys):
    shutil.copytree(trained("boxes"), directory := tmp_path / "run")
    torch.save({"model": {"weight": torch.ones(1)}}, directory / "model_final.pth")
    before = (directory / "model_final.pth").read_bytes()
    command = "train", "--resume", "--data", scenes, TINY
    assert "model_final.pth is not recognised" in refusal(capsys, *command, OUTPUT_DIR=directory)
    assert (directory / "model_final.pth").read_bytes() == before


def test_evaluation_repeats_but_keeps_a_file_put_in_its_place(weights, scenes, tmp_path, capsys):
    results = detr_d2.evaluate(weights, scenes, output=tmp_path)
    with edited(tmp_path / "inference/setup.json") as setup:
        del setup["results_sha256"]  # as 0.2.0 wrote it
    assert detr_d2.evaluate(weights, scenes, output=tmp_path) == results
    command = "train", "--eval-only", "--data", scenes, {"MODEL.WEIGHTS": weights}
    for name in ("inference/coco_instances_results.json", "results.json"):
        write_user_file(tmp_path / name)
        assert_refused(capsys, tmp_path, *command, message=name, OUTPUT_DIR=tmp_path)


def test_evaluation_repeats_with_a_users_evaluator(weights, scenes, tmp_path):
    class Evaluator(DatasetEvaluator):
        def evaluate(self):
            return {"counts": [1, 2]}

    class Trainer(detr_d2.DetrTrainer):
        @classmethod
        def build_evaluator(cls, cfg, dataset_name):
            return Evaluator()

    cfg = make_config("detr_r50_finetune", None, weights, tmp_path, scenes)
    assert Trainer.evaluate(cfg) == Trainer.evaluate(cfg) == {"counts": [1, 2]}


def test_testing_a_model_keeps_another_tools_predictions(weights, scenes, tmp_path):
    write_json(path := tmp_path / "inference/coco_instances_results.json", [{"image_id": 1}])
    cfg = make_config("detr_r50_finetune", {"DATASETS.TEST": "val"}, weights, tmp_path, scenes)
    with pytest.raises(detr_d2.UserError, match="would be lost"):
        detr_d2.DetrTrainer.test(cfg, detr_d2.Predictor(weights).model)
    assert read_json(path) == [{"image_id": 1}]


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_a_sheet_replaces_only_a_drawing(scenes, tmp_path, capsys, suffix):
    shutil.copytree(scenes, dataset := tmp_path / "data")
    command = "check", dataset, TINY, "--sheet"
    assert_refused(capsys, dataset, *command, min(dataset.glob(f"train/**/*{suffix}")))
    for _ in range(2):
        run(*command, tmp_path / f"sheet{suffix}")


def test_a_sheet_keeps_a_drawing_that_has_been_labelled(weights, scenes, tmp_path, capsys):
    dataset = tmp_path / "drawn"
    run("predict", "--weights", weights, "--input", scenes / "train/*.jpg", "--output", dataset)
    (dataset / "predictions.json").unlink()
    shutil.copy(scenes / "train/annotations.json", dataset)
    command = "check", dataset, TINY, "--sheet", min(dataset.glob("*.jpg"))
    assert_refused(capsys, dataset, *command, message="is an input")


def test_a_report_replaces_only_a_report(trained, tmp_path, capsys):
    shutil.copytree(trained("boxes"), directory := tmp_path / "run")
    for name in ("model_best.pth", "results.json", "inference"):
        assert_refused(capsys, directory, "report", directory, "--output", directory / name)
    report = directory / "report.html"
    report.write_text(report.read_text().replace('name="generator"', ""))  # as 0.2.0 wrote it
    run("report", directory)
    assert 'name="generator"' in report.read_text()
    report.write_text("<!doctype html><title>Notes</title>")
    assert_refused(capsys, directory, "report", directory)


def test_a_report_on_a_dataset_is_refused(tmp_path, capsys):
    write_json(tmp_path / "results.json", [{"image": "a.jpg"}])
    assert_refused(capsys, tmp_path, "report", tmp_path, message="holds no metrics")


def test_export_replaces_only_its_own_model(weights, tmp_path, capsys):
    onnx = pytest.importorskip("onnx")
    command = "export", "--weights", weights, "--output", (path := tmp_path / "model.onnx")
    model = onnx.ModelProto()  # a real export takes too long, and only its metadata counts
    onnx.helper.set_model_props(model, dict.fromkeys(_metadata(detr_d2.Predictor(weights)), ""))
    onnx.save(model, path)
    # Export finds this error after the guard has passed.
    assert "Give --int8" in refusal(capsys, *command, "--symmetric")
    del model.metadata_props[:]
    for content in (model.SerializeToString(), USER_CONTENT):
        path.write_bytes(content)
        assert_refused(capsys, tmp_path, *command)


@pytest.mark.parametrize("name", ["predict", "explain"])
def test_a_photo_at_a_name_that_was_drawn_is_kept(weights, photo, tmp_path, capsys, name):
    command = name, "--weights", weights, "--input", photo, "--output", tmp_path
    run(*command)
    run(*command)
    shutil.copy(photo, min(tmp_path.glob("*.jpg")))
    assert_refused(capsys, tmp_path, *command)
    assert_refused(capsys, tmp_path, *command, "--input", tmp_path, message="holds input files")


def write_clip(path):
    with video.writing_video(path, Fraction(5)) as writer:
        writer.write(np.zeros((64, 96, 3), np.uint8), 0)


def test_a_video_at_a_name_that_was_drawn_is_kept(weights, tmp_path, capsys, monkeypatch):
    clip, output = tmp_path / "clip.mp4", tmp_path / "found"
    with monkeypatch.context() as patch:
        patch.setattr(video, "_COMMENT", "")
        write_clip(clip)
    command = "predict", "--weights", weights, "--input", clip, "--output", output
    run(*command)
    run(*command)
    shutil.copy(clip, output)
    assert_refused(capsys, output, *command)

    write_json(output / ".detr-d2.json", ["clip.mp4"])  # 0.2.0 listed its unmarked videos
    (output / "clip.mp4").write_bytes(clip.read_bytes().replace(b"crf=20.0", b"crf=23.0"))
    assert_refused(capsys, output, *command)
    shutil.copy(clip, output)
    run(*command)
    assert video.is_drawn_video(output / "clip.mp4")


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_an_input_is_known_through_a_link(tmp_path, link):
    write_user_file(source := tmp_path / "source")
    link(source, tmp_path / "link")
    check_outputs([source], Path.is_file, "--output", [str(tmp_path / "missing")])
    with pytest.raises(detr_d2.UserError, match="is an input"):
        check_outputs([source], Path.is_file, "--output", [str(tmp_path / "link")])


def test_a_path_below_a_file_is_refused(tmp_path):
    write_user_file(tmp_path / "file")
    with pytest.raises(detr_d2.UserError, match="is a file, not a directory"):
        check_outputs([tmp_path / "file/sub/report.html"], Path.is_file, "--output")
