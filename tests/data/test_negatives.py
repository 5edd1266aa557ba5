import shutil

import numpy as np
import pytest
from PIL import Image

import detr_d2
from detr_d2.api import make_config
from detr_d2.data.scenes import write_scenes
from detr_d2.files import read_json
from detr_d2.recipe.resolve import resolve
from tests.tiny import TINY, refusal, run


def write_empty_scenes(folder, count):
    folder.mkdir()
    for number in range(count):
        blotches = np.random.default_rng(number).integers(256, size=(4, 6, 3), dtype=np.uint8)
        Image.fromarray(blotches).resize((96, 64)).save(folder / f"{number}.png")
    return folder


def resolved_data(scenes, negatives, **more):
    cfg = make_config("detr_r50_finetune", TINY, data=scenes, negatives=negatives, **more)
    return resolve(cfg, "train")


@pytest.mark.parametrize(("count", "trained", "held"), [(9, 6, 3), (30, 12, 10)])
def test_some_are_trained_on_and_others_held_out(scenes, tmp_path, count, trained, held):
    folder = write_empty_scenes(tmp_path / "empty", count)
    shutil.copy(folder / "0.png", folder / "copy.png")
    data = resolved_data(scenes, folder).data
    assert ((data.train.counts == 0).sum(), len(data.negatives)) == (trained, held)
    assert np.isin(data.train.fingerprints["digest"], data.seen["digest"]).all()
    assert not np.isin(data.negatives.fingerprints["digest"], data.seen["digest"]).any()
    assert [len(records) for records in data.tests.values()] == [10]


def test_self_training_never_labels_a_negative(scenes, tmp_path):
    negatives = write_empty_scenes(tmp_path / "empty", 9)
    photos = write_empty_scenes(tmp_path / "photos", 12)
    paths = resolved_data(scenes, negatives, unlabeled=photos).unlabeled.paths
    assert sorted(paths) == sorted(str(photos / f"{number}.png") for number in (9, 10, 11))


def test_a_photo_with_labelled_objects_is_refused(scenes, tmp_path, capsys):
    folder = write_empty_scenes(tmp_path / "empty", 3)
    shutil.copy(min(scenes.glob("val/*.jpg")), folder / "full.jpg")
    command = ["train", "--data", scenes, "--negatives", folder, TINY]
    assert "full.jpg" in refusal(capsys, *command, OUTPUT_DIR=tmp_path / "run")


def test_a_labelled_photo_that_the_run_does_not_use_is_refused_too(scenes, trained, tmp_path):
    data, folder = shutil.copytree(scenes, tmp_path / "data"), tmp_path / "empty"
    write_scenes(data / "test", 3, seed=7, size=(64, 96))
    shutil.copy(min(data.glob("test/*.jpg")), write_empty_scenes(folder, 3) / "full.jpg")
    with pytest.raises(detr_d2.UserError, match=r"full\.jpg"):
        resolved_data(data, folder)
    with pytest.raises(detr_d2.UserError, match=r"full\.jpg"):
        detr_d2.evaluate(trained("boxes") / "model_best.pth", data, negatives=folder)

    with Image.open(folder / "full.jpg") as image:
        image.transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(folder / "full.jpg")
    loaded = resolved_data(data, folder).data
    assert (loaded.train.counts == 0).sum() + len(loaded.negatives) == 3


def test_re_encoded_copies_of_labelled_photos_are_left_out(scenes, tmp_path):
    folder = write_empty_scenes(tmp_path / "empty", 9)
    for photo in scenes.glob("*/*.jpg"):
        Image.open(photo).save(folder / f"{photo.stem}.png")
    data = resolved_data(scenes, folder).data
    assert ((data.train.counts == 0).sum(), len(data.negatives)) == (6, 3)


def test_a_fixed_cameras_frames_are_held_out_counted_and_resumed(scenes, tmp_path):
    folder, rng = write_empty_scenes(tmp_path / "empty", 1), np.random.default_rng(0)
    view = np.array(Image.open(folder / "0.png"))
    for number in range(15):
        frame = view * rng.uniform(0.8, 1.1) + rng.normal(0, 4, view.shape)
        Image.fromarray(frame.clip(0, 255).astype(np.uint8)).save(folder / f"{number}.png")
    options = {"negatives": folder, "output": tmp_path / "run", "resume": True}
    for steps in (1, 2):
        done = detr_d2.train(scenes, overrides=TINY | {"SOLVER.MAX_ITER": steps}, **options)
        assert done.results["negatives"]["images"] == 5
    assert detr_d2.evaluate(done.weights, scenes, negatives=folder)["negatives"]["images"] == 5


def test_a_run_counts_false_alarms_in_those_held_out_and_resumes(scenes, tmp_path, capsys):
    folder, output = write_empty_scenes(tmp_path / "empty", 9), tmp_path / "run"
    done = detr_d2.train(scenes, negatives=folder, output=output, overrides=TINY)
    assert done.results["negatives"]["images"] == 3
    again = detr_d2.evaluate(done.weights, scenes, negatives=folder)
    assert again["negatives"] == done.results["negatives"]
    assert detr_d2.evaluate(done.weights, scenes)["bbox"] == again["bbox"]

    command = ["train", "--data", scenes, "--resume"]
    longer = TINY | {"SOLVER.MAX_ITER": 5, "OUTPUT_DIR": output}
    assert "training images" in refusal(capsys, *command, longer)
    run(*command, "--negatives", folder, longer)
    assert read_json(output / "latest/results.json")["negatives"]["images"] == 3


def test_evaluation_counts_what_predict_would_show(trained, scenes, tmp_path):
    weights, folder = trained("boxes") / "model_best.pth", write_empty_scenes(tmp_path / "empty", 4)
    shown = sum(len(output["instances"]) for output in detr_d2.Predictor(weights)(folder))
    results = detr_d2.evaluate(weights, scenes, negatives=folder)
    assert shown and results["negatives"] == {"images": 4, "false_alarms": shown}
