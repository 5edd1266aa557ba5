"""Work survives errors, signals and damaged files, and a run's files describe its best model."""

import os
import shutil
import signal

import pytest
import torch
from detectron2.engine import HookBase

import detr_d2
from detr_d2.api import make_config
from detr_d2.data.scenes import write_scenes
from detr_d2.engine import eval_hook
from detr_d2.engine.train_loop import StepTrainer
from detr_d2.evaluation.evaluator import DetectionEvaluator
from detr_d2.files import read_json
from tests.tiny import TINY, edited, refusal, run, saved


@pytest.fixture
def data(scenes, tmp_path):
    return shutil.copytree(scenes, tmp_path / "data")


def train(data, folder, *flags, **settings):
    run("train", "--data", data, *flags, TINY | settings, OUTPUT_DIR=folder)


def assert_same_weights(first, second):
    torch.testing.assert_close(saved(first)["model"], saved(second)["model"], atol=0, rtol=0)


def before_call(monkeypatch, owner, method, number, action):
    """Do something before the method's `number`th call. Returns the list of its calls."""
    original, calls = getattr(owner, method), []

    def watched(*arguments):
        calls.append(arguments)
        if len(calls) == number:
            action()
        return original(*arguments)

    monkeypatch.setattr(owner, method, watched)
    return calls


def exhaust_memory():
    torch.empty(2**60, dtype=torch.uint8)


def test_lack_of_memory_is_a_message_and_the_steps_made_are_kept(
    scenes, tmp_path, capsys, monkeypatch
):
    train(scenes, tmp_path / "whole")
    before_call(monkeypatch, StepTrainer, "compute_gradients", 3, exhaust_memory)
    command = ["train", "--data", scenes, TINY, {"OUTPUT_DIR": tmp_path / "broken"}]
    assert "SOLVER.ACCUMULATE" in refusal(capsys, *command)
    run(*command, "--resume")
    assert "Steps 3 to 4" in capsys.readouterr().out
    assert_same_weights(tmp_path / "whole/model_final.pth", tmp_path / "broken/model_final.pth")


def test_a_signal_ends_an_evaluation_at_once_and_resuming_repeats_it(scenes, tmp_path, monkeypatch):
    settings = {"TEST.EVAL_PERIOD": 2, "TEST.IMS_PER_BATCH": 1}
    train(scenes, tmp_path / "whole", **settings)
    hang_up = lambda: os.kill(os.getpid(), signal.SIGHUP)  # noqa: E731
    calls = before_call(monkeypatch, DetectionEvaluator, "process", 2, hang_up)
    with pytest.raises(SystemExit) as stop:
        train(scenes, tmp_path / "broken", **settings)
    assert (stop.value.code, len(calls)) == (129, 2)
    train(scenes, tmp_path / "broken", "--resume", **settings)
    assert len(calls) == 2 + 2 * 10
    assert_same_weights(tmp_path / "whole/model_best.pth", tmp_path / "broken/model_best.pth")


def test_a_checkpoint_comes_before_each_evaluation_and_with_the_clock(
    scenes, tmp_path, monkeypatch
):
    found = []

    def look():
        found.append(sorted(path.name for path in tmp_path.glob("model_0*")))

    before_call(monkeypatch, StepTrainer, "run_step", 2, look)
    before_call(monkeypatch, DetectionEvaluator, "process", 1, look)
    train(scenes, tmp_path, **{"SOLVER.CHECKPOINT_MINUTES": 1e-9})
    assert found == [["model_0000000.pth"], ["model_0000002.pth", "model_0000003.pth"]]


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b[:-90000] + bytes(999) + b[-89001:]]
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(
    scenes, tmp_path, monkeypatch, capsys, damage
):
    settings = {"SOLVER.CHECKPOINT_PERIOD": 1}
    train(scenes, tmp_path / "whole", **settings)
    before_call(monkeypatch, StepTrainer, "run_step", 4, exhaust_memory)
    with pytest.raises(SystemExit):
        train(scenes, tmp_path, **settings)
    newest = tmp_path / "model_0000002.pth"
    newest.write_bytes(damage(newest.read_bytes()))
    train(scenes, tmp_path, "--resume", **settings)
    assert "model_0000002.pth is damaged" in capsys.readouterr().out
    assert_same_weights(tmp_path / "whole/model_final.pth", tmp_path / "model_final.pth")


def test_resume_says_that_it_starts_anew_and_never_replaces_a_model(scenes, tmp_path, capsys):
    train(scenes, tmp_path, "--resume")
    assert "starts at step 1" in capsys.readouterr().out
    for name in ("model_0000003.pth", "model_final.pth"):
        (tmp_path / name).unlink()
    command = ["train", "--resume", "--data", scenes, TINY, {"OUTPUT_DIR": tmp_path}]
    assert "another run's model_best.pth" in refusal(capsys, *command)


def test_images_damaged_before_or_during_a_run_are_left_out_and_may_be_removed(
    data, tmp_path, monkeypatch, capsys
):
    def damage(path):
        path.write_bytes(path.read_bytes()[:700])

    lost = min(data.glob("train/*.jpg"))
    damage(min(data.glob("val/*.jpg")))
    before_call(
        monkeypatch,
        StepTrainer,
        "run_step",
        1,
        lambda: [damage(lost), damage(max(data.glob("val/*.jpg")))],
    )
    train(data, tmp_path / "run")
    assert str(lost) in capsys.readouterr().out
    assert read_json(tmp_path / "run/results.json")["left_out"] == {"seen": 0, "unreadable": 2}
    lost.unlink()
    train(data, tmp_path / "run", "--resume", **{"SOLVER.MAX_ITER": 5})
    assert "1 training images are gone" in capsys.readouterr().out


def shift_a_box(content):
    content["annotations"][0]["bbox"][0] += 1


def swap_two_masks(content):
    first, second = content["annotations"][:2]
    first["segmentation"], second["segmentation"] = second["segmentation"], first["segmentation"]


@pytest.mark.parametrize("change", [shift_a_box, swap_two_masks])
def test_resume_refuses_changed_labels(data, tmp_path, capsys, change):
    settings = TINY | {"MODEL.MASK_ON": True, "SOLVER.MAX_ITER": 1, "OUTPUT_DIR": tmp_path / "run"}
    run("train", "--data", data, settings)
    with edited(data / "train/annotations.json") as content:
        change(content)
    assert "have changed" in refusal(capsys, "train", "--resume", "--data", data, settings)


def scripted(monkeypatch, scores):
    remaining = iter(scores)
    monkeypatch.setattr(eval_hook, "headline", lambda _: next(remaining))


def test_the_best_model_its_results_and_early_stopping_survive_resume(
    scenes, tmp_path, monkeypatch
):
    scripted(monkeypatch, [1.0, 5.0, float("nan"), 3.0])
    settings = {"TEST.EVAL_PERIOD": 1, "SOLVER.PATIENCE": 2}
    train(scenes, tmp_path, **settings, **{"SOLVER.MAX_ITER": 2})
    shutil.copy(tmp_path / "model_final.pth", tmp_path / "second.bin")
    found = (tmp_path / "inference/coco_instances_results.json").read_text()
    train(scenes, tmp_path, "--resume", **settings, **{"SOLVER.MAX_ITER": 20})
    assert_same_weights(tmp_path / "model_best.pth", tmp_path / "second.bin")
    assert [path.name for path in tmp_path.glob("model_0*")] == ["model_0000003.pth"]
    assert (tmp_path / "inference/coco_instances_results.json").read_text() == found
    assert (tmp_path / "latest/inference/coco_instances_results.json").read_text() != found


@pytest.mark.parametrize(("is_small", "scores"), [(False, [0.0] * 4), (True, [9.0, 1.0, 1.0, 1.0])])
def test_a_tie_or_a_small_validation_set_gives_the_final_model(
    data, tmp_path, monkeypatch, is_small, scores
):
    scripted(monkeypatch, scores)
    monkeypatch.setattr("detr_d2.evaluation.threshold.best_f1", lambda *_: (0.01, 0.5))
    if is_small:
        write_scenes(data / "val", 4, seed=2, size=(64, 96))
    train(data, tmp_path, **{"TEST.EVAL_PERIOD": 1})
    assert_same_weights(tmp_path / "model_best.pth", tmp_path / "model_final.pth")
    predictor = detr_d2.Predictor(tmp_path / "model_best.pth", calibrated=False)
    assert predictor.threshold == (0.3 if is_small else 0.01)


def test_no_evaluation_replaces_a_runs_own_files(trained, scenes, tmp_path):
    trainer = detr_d2.DetrTrainer(make_config("detr_r50_finetune", TINY, None, tmp_path, scenes))
    trainer.train()
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    trainer.test(trainer.cfg, trainer.model)
    other = {"MODEL.WEIGHTS": trained("masks") / "model_best.pth", "OUTPUT_DIR": tmp_path}
    run("train", "--eval-only", "--data", scenes, other)
    assert all(path.read_bytes() == content for path, content in before.items())
    assert "segm" in read_json(tmp_path / "evaluation-2/results.json")


def test_after_an_interrupt_in_a_notebook_train_goes_on(scenes, tmp_path):
    class Interrupt(HookBase):
        def after_step(self):
            if self.trainer.iter == 1:
                os.kill(os.getpid(), signal.SIGINT)

    train(scenes, tmp_path / "whole")
    trainer = detr_d2.DetrTrainer(make_config("detr_r50_finetune", TINY, None, tmp_path, scenes))
    trainer.register_hooks([Interrupt()])
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert "bbox" in trainer.train()
    assert_same_weights(tmp_path / "whole/model_final.pth", tmp_path / "model_final.pth")


def test_too_many_objects_are_refused_before_the_first_step(data, tmp_path, capsys):
    with edited(data / "train/annotations.json") as content:
        content["annotations"] = [
            {"image_id": 1, "category_id": 1, "bbox": [n % 80, n // 80, 5, 5]} for n in range(2001)
        ]
    whole = TINY | {"INPUT.TILES.SIDE": 0, "OUTPUT_DIR": tmp_path}  # tiles would share them out
    assert "up to 2000 boxes" in refusal(capsys, "train", "--data", data, whole)
