import os
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import detr_d2
from detr_d2.checkpoint.description import seen_images
from detr_d2.config.loading import load_config
from detr_d2.data.samplers import round_bounds
from detr_d2.data.scenes import draw_scene, write_scenes
from detr_d2.engine.train_loop import StepTrainer as Trainer
from detr_d2.labelling import pseudo_labels
from detr_d2.recipe.schedule import plan_length, plan_self_training
from detr_d2.visualization.drawing import save_picture
from tests.tiny import TINY, finish, run, saved, start

SETTINGS = TINY | {
    "MODEL.MASK_ON": True,
    "SOLVER.MAX_ITER": 14,
    "SOLVER.LOSS_WATCH.ENABLED": True,
    "SELF_TRAINING.START": 0.3,
    "SELF_TRAINING.SHARE": 0.5,
    "SELF_TRAINING.THRESHOLD": 0,
    "SELF_TRAINING.ROUND_IMAGES": 8,
    "SEED": 0,
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    for seed, (name, count) in enumerate({"train": 4, "val": 4, "more": 16, "test": 4}.items()):
        write_scenes(folder / name, count, seed, (64, 96), labels=name != "more")
    shutil.copy(min(folder.glob("val/*.jpg")), folder / "more/renamed.jpg")
    with Image.open(min(folder.glob("test/*.jpg"))) as photo:
        photo.resize((144, 96)).save(folder / "more/resized.jpg", quality=50)
    save_picture(
        Image.fromarray(draw_scene(np.random.default_rng(9), 64, 96)[0]), folder / "more/result.jpg"
    )
    return ["--data", folder, "--unlabeled", folder]


def last_state(folder):
    return saved(max(folder.glob("model_0*.pth")))


def test_rounds_use_each_unlabeled_image_and_never_a_held_out_one(data, tmp_path, monkeypatch):
    steps, compute = [], Trainer.compute_gradients

    def watched(trainer, samples, totals):
        steps.append([sample["file_name"] for sample in samples])
        return compute(trainer, samples, totals)

    monkeypatch.setattr(Trainer, "compute_gradients", watched)
    run("train", *data, SETTINGS, OUTPUT_DIR=tmp_path)
    folders = [{name.split("/")[-2] for name in step} for step in steps]
    assert folders == [{"train"}] * 4 + [{"more"}, {"train"}] * 4 + [{"train"}] * 2
    seen = {name for step in steps[4:12:2] for name in step}
    assert seen == {str(path) for path in data[1].glob("more/[!r]*.jpg")}
    suspects = last_state(tmp_path)["training"]["hooks"]["LossWatch"]["images"]
    assert set(suspects) == set(steps[0])


def test_a_run_resumed_within_a_round_keeps_its_labels(data, tmp_path, monkeypatch):
    run("train", *data, SETTINGS, OUTPUT_DIR=tmp_path / "whole")
    step = Trainer.run_step

    def interrupted(trainer):
        if trainer.iter == 5:
            os.kill(os.getpid(), 15)
        step(trainer)

    monkeypatch.setattr(Trainer, "run_step", interrupted)
    with pytest.raises(SystemExit):
        run("train", *data, SETTINGS, OUTPUT_DIR=tmp_path / "broken")
    run("train", "--resume", *data, SETTINGS, OUTPUT_DIR=tmp_path / "broken")
    weights = [last_state(tmp_path / name)["model"] for name in ("whole", "broken")]
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def interrupt_in_first_round(monkeypatch, *words):
    run_step = Trainer.run_step

    def run_step_or_stop(trainer):
        if trainer.iter == 5:
            os.kill(os.getpid(), 15)
        run_step(trainer)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Trainer, "run_step", run_step_or_stop)
        run(*words)


@pytest.mark.parametrize("is_replaced", [True, False])
def test_pseudo_labels_follow_the_content_of_files(
    data, tmp_path, monkeypatch, capsys, is_replaced
):
    write_scenes(photos := tmp_path / "photos", 16, 7, (64, 96), labels=False)
    command = "train", *data[:2], SETTINGS, {"OUTPUT_DIR": tmp_path / "run"}, "--unlabeled"
    interrupt_in_first_round(monkeypatch, *command, photos)
    assert "round 1 of 2" in capsys.readouterr().out
    if is_replaced:
        for path in photos.iterdir():
            Image.open(path).rotate(180).save(path)
    else:
        photos = photos.rename(tmp_path / "moved")
    run(*command, photos, "--resume")
    log = capsys.readouterr().out
    assert ("round 1 of 2" in log) == ("8 of their 8 images have changed" in log) == is_replaced
    assert "Left out" not in log


def test_only_pseudo_labelled_photos_count_as_trained_on(data, tmp_path):
    write_scenes(photos := tmp_path / "photos", 16, 7, (64, 96))
    shutil.rmtree(photos / "panoptic")
    (photos / "panoptic.json").unlink()
    settings = SETTINGS | {"SOLVER.MAX_ITER": 4}
    run("train", *data[:2], "--unlabeled", photos, settings, OUTPUT_DIR=tmp_path / "run")
    state = last_state(tmp_path / "run")
    assert len(state["training"]["hooks"]["SelfTraining"]["pseudo_labels"]) == 4
    assert len(seen_images(state["detr_d2"])) == 4 + 4
    results = detr_d2.evaluate(tmp_path / "run/model_final.pth", photos)
    assert results["left_out"]["seen"] == 4


def test_two_ranks_share_the_labelling(data, tmp_path):
    short = SETTINGS | {
        "SOLVER.MAX_ITER": 4,
        "SELF_TRAINING.START": 0,
        "SELF_TRAINING.END": 1,
        "TEST.IMS_PER_BATCH": 2,
    }
    run("train", *data, short, OUTPUT_DIR=tmp_path / "one")
    finish(start("train_net.py", "--num-gpus", 2, *data, short, OUTPUT_DIR=tmp_path / "two"))
    one, two = (
        [
            (record["file_name"], [item["category_id"] for item in record["annotations"]])
            for record in last_state(tmp_path / name)["training"]["hooks"]["SelfTraining"][
                "pseudo_labels"
            ]
        ]
        for name in ("one", "two")
    )
    assert one == two and len(one) == 8


@pytest.mark.parametrize(
    ("labelled", "unlabeled", "steps", "share"),
    [(250, 4000, 1875, 0.8), (20, 4000, 900, 0.8), (4000, 1000, 12500, 0.2)],
)
def test_length_and_share_follow_both_sets(labelled, unlabeled, steps, share):
    cfg = load_config("detr_r50_finetune")
    plan_length(cfg, labelled, plan_self_training(cfg, labelled, unlabeled))
    assert (steps, share) == (cfg.SOLVER.MAX_ITER, cfg.SELF_TRAINING.SHARE)


@pytest.mark.parametrize(("steps", "first"), [(240, None), (500, 300), (1800, 540)])
def test_no_image_is_labelled_by_a_model_that_has_hardly_trained(steps, first, caplog):
    settings = {"SOLVER.MAX_ITER": steps, "SOLVER.IMS_PER_BATCH": 4}
    cfg = load_config("detr_r50_masks_finetune", settings)
    plan_self_training(cfg, 12, 49)
    assert next(iter(round_bounds(cfg)[:-1]), None) == first
    assert ("are not used" in caplog.text) == (first is None)


def test_the_teacher_names_the_objects_and_stays_out_of_the_model(
    data, teacher, tmp_path, monkeypatch
):
    widths, spread = set(), pseudo_labels.spread_classes

    def watched(found, known):
        widths.update(one.features.shape[1] for one in (*found, *known))
        return spread(found, known)

    monkeypatch.setattr(pseudo_labels, "spread_classes", watched)
    run("train", *data, SETTINGS | teacher | {"SOLVER.MAX_ITER": 4}, OUTPUT_DIR=tmp_path)
    assert widths == {2 * 16}
    assert not any("teacher" in name for name in last_state(tmp_path)["model"])
