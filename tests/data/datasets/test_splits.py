"""A score is never of images that the model has seen."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from detectron2.data import DatasetCatalog
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import detr_d2
from detr_d2.data.datasets.splits import hold_out
from detr_d2.data.fingerprints import NO_IMAGES, fingerprint
from detr_d2.data.scenes import draw_scene, write_scenes
from detr_d2.files import read_json, write_json
from tests.tiny import TINY, edited, refusal, run, saved

QUICK = TINY | {"SOLVER.MAX_ITER": 1, "TEST.LOSS_IMAGES": 0}


def scored(folder):
    return {e["image_id"] for e in read_json(folder / "inference/coco_instances_results.json")}


def sides(*folders):
    names = detr_d2.register_dataset("sides", folders)
    return {
        split: {Path(d["file_name"]).read_bytes() for d in DatasetCatalog.get(name)}
        for split, name in names.items()
    }


def write_frames(folder, pictures, boxes):
    folder.mkdir(exist_ok=True)
    for number, picture in enumerate(pictures):
        Image.fromarray(picture).save(folder / f"{number}.jpg", quality=92)
    content = {
        "images": [{"id": n, "file_name": f"{n}.jpg"} for n in range(len(pictures))],
        "categories": [{"id": 1, "name": "thing"}],
        "annotations": [{"image_id": n, "category_id": 1, "bbox": b} for n, b in enumerate(boxes)],
    }
    write_json(folder / "labels.json", content)


def noisy(picture, rng):
    return (picture + rng.normal(0, 3, picture.shape)).clip(0, 255).astype(np.uint8)


@pytest.fixture
def unsplit(tmp_path):
    write_scenes(tmp_path / "data", 40, seed=5, size=(64, 96))
    return tmp_path / "data"


def test_evaluation_leaves_out_training_images_whatever_became_of_them(unsplit, tmp_path):
    done = detr_d2.train(unsplit, output=tmp_path / "run", overrides=QUICK)
    held_out = scored(done.folder)
    assert len(held_out) >= 10 and b"scene_5" not in done.weights.read_bytes()
    with edited(unsplit / "annotations.json") as content:
        content["annotations"][0]["bbox"][2] -= 1
        for image in content["images"]:
            old, image["file_name"] = unsplit / image["file_name"], f"new{image['id']}.jpg"
            Image.open(old).save(unsplit / image["file_name"], quality=60)
            old.unlink()
    results = detr_d2.evaluate(done.weights, unsplit, output=tmp_path / "again")
    assert scored(tmp_path / "again") == held_out
    assert results["left_out"] == {"seen": 40 - len(held_out), "unreadable": 0}
    assert (
        f"{40 - len(held_out)} more are not scored" in (tmp_path / "again/log_eval.txt").read_text()
    )


def test_a_set_that_was_trained_on_whole_is_scored_only_on_request(
    trained, scenes, tmp_path, capsys
):
    command = ["train", "--eval-only", "--data", scenes, {"DATASETS.TEST": "train"}]
    command += [{"MODEL.WEIGHTS": trained("masks") / "model_best.pth", "OUTPUT_DIR": tmp_path}]
    assert "trained on every image" in refusal(capsys, *command)
    run(*command, {"TEST.SCORE_SEEN_IMAGES": True})
    assert len(scored(tmp_path)) == len(list(scenes.glob("train/*.jpg")))


def test_a_run_never_validates_on_what_any_earlier_one_trained_on(unsplit, tmp_path):
    labels = unsplit / "annotations.json"
    everything = {"DATASETS.TRAIN": labels, "DATASETS.TEST": ()}
    weights = detr_d2.train(output=tmp_path / "1", overrides=QUICK | everything).weights
    write_scenes(tmp_path / "other", 12, seed=6, size=(64, 96))
    second = detr_d2.train(
        tmp_path / "other", weights=weights, output=tmp_path / "2", overrides=QUICK
    )
    third = detr_d2.train(unsplit, weights=second.weights, output=tmp_path / "3", overrides=QUICK)
    assert second.results and not third.results and third.weights.exists()


def test_adding_and_renaming_move_no_training_image_into_validation(tmp_path):
    for day in (1, 2):
        write_scenes(tmp_path / f"day{day}", 60, seed=day, size=(64, 96))
    before = sides(tmp_path / "day1")
    for day in (1, 2):
        with edited(tmp_path / f"day{day}/annotations.json") as content:
            for image in content["images"]:
                photo = tmp_path / f"day{day}" / image["file_name"]
                image["file_name"] = photo.rename(photo.with_name(f"{image['id']}.jpg")).name
    assert sides(tmp_path / "day1") == before
    after = sides(tmp_path / "day1", tmp_path / "day2")
    assert not after["val"] & before["train"] and len(after["val"] | after["train"]) == 120
    assert len(after["val"] & before["val"]) >= 0.7 * len(before["val"])


def test_each_burst_of_near_copies_stays_on_one_side(tmp_path):
    rng = np.random.default_rng(0)
    stills = [draw_scene(rng, 128, 192)[0] for _ in range(10)]
    frames = [noisy(np.roll(still, n % 3, 1), rng) for still in stills for n in range(20)]
    write_frames(tmp_path, frames, [[20 + n % 3, 20, 30, 30] for n in range(200)])
    held = DatasetCatalog.get(detr_d2.register_dataset("bursts", tmp_path)["val"])
    bursts = np.bincount([entry["image_id"] // 20 for entry in held])
    assert set(bursts) <= {0, 20} and 20 <= len(held) <= 70


def test_one_long_video_is_cut_with_a_gap_and_one_still_scene_is_not_cut(tmp_path):
    rng = np.random.default_rng(0)
    panorama = np.hstack([draw_scene(rng, 128, 192)[0] for _ in range(3)])
    frames = [noisy(panorama[:, n : n + 192], rng) for n in range(200)]
    write_frames(tmp_path / "pan", frames, [[20, 20, 30, 30]] * 200)
    names = detr_d2.register_dataset("pan", tmp_path / "pan")
    train, val = ([d["image_id"] for d in DatasetCatalog.get(names[s])] for s in ("train", "val"))
    assert len(val) >= 10 and np.abs(np.subtract.outer(train, val)).min() > 2

    write_frames(
        tmp_path / "still", [noisy(frames[0], rng) for _ in range(60)], [[9, 9, 30, 30]] * 60
    )
    assert {split: len(files) for split, files in sides(tmp_path / "still").items()} == {
        "train": 60
    }


def test_a_fixed_cameras_photos_of_other_objects_are_not_copies(tmp_path):
    rng = np.random.default_rng(0)
    background = draw_scene(rng, 256, 384)[0]
    corners = [(10 + 36 * (n % 10), 10 + 40 * (n // 10)) for n in range(60)]
    frames = [background.copy() for _ in corners]
    for frame, (x, y) in zip(frames, corners, strict=True):
        frame[y : y + 8, x : x + 8] = 0
    boxes = [[x, y, 8, 8] for x, y in corners]
    write_frames(tmp_path / "first", frames[1:], boxes[1:])
    # A later round has other scenes, and one more photo of this camera. A third repeats one.
    others = [draw_scene(rng, 256, 384)[0] for _ in range(12)]
    write_frames(tmp_path / "second", [frames[0], *others], boxes[:13])
    write_frames(tmp_path / "third", [noisy(others[0], rng)], boxes[:1])
    found = sides(*(tmp_path / name for name in ("first", "second", "third")))
    assert len(found["val"]) >= 10 and len(found["val"] | found["train"]) == 72


def test_check_names_copies_between_the_users_own_splits(scenes, tmp_path, capsys):
    shutil.copytree(scenes, tmp_path, dirs_exist_ok=True)
    copy = min(tmp_path.glob("val/*.jpg"))
    Image.open(min(tmp_path.glob("train/*.jpg"))).save(copy, quality=50)
    run("check", tmp_path, TINY)
    output = capsys.readouterr().out
    assert "1 more are not scored" in output and str(copy) in output and "roughly" in output


@settings(max_examples=40)
@given(
    st.lists(st.sets(st.integers(0, 3), max_size=2), min_size=2, max_size=60), st.integers(0, 99)
)
def test_enough_is_held_out_and_no_class_leaves_training(classes, seed):
    rng = np.random.default_rng(seed)
    pictures = rng.integers(256, size=(len(classes), 16, 16, 3), dtype=np.uint8)
    records = [
        {
            "file_name": "a.jpg",
            "fingerprint": fingerprint(picture.tobytes(), picture),
            "annotations": [{"category_id": label, "iscrowd": 0} for label in labels],
        }
        for picture, labels in zip(pictures, classes, strict=True)
    ]
    held = hold_out(records, NO_IMAGES)
    train, val = ({k for n in np.flatnonzero(side) for k in classes[n]} for side in (~held, held))
    assert train == set().union(*classes) and held.sum() <= len(classes) / 2
    if len(classes) >= 15:
        assert held.sum() >= min(10, len(classes) // 3)
        assert val >= {k for k in train if sum(k in labels for labels in classes) >= 5}


@pytest.mark.parametrize("with_data", [False, True])
def test_several_training_sets_have_one_validation_set(tmp_path, with_data):
    files = []
    for seed in (1, 2):
        write_scenes(tmp_path / f"part{seed}", 30, seed, size=(64, 96))
        files.append(str(tmp_path / f"part{seed}/annotations.json"))
    data = tmp_path / "part1" if with_data else ()
    done = detr_d2.train(data, output=tmp_path / "run", overrides=QUICK | {"DATASETS.TRAIN": files})
    analysis = read_json(done.folder / "inference/analysis.json")
    assert list(done.results) == ["bbox"] and len(scored(done.folder)) >= 10
    assert {Path(image["file_name"]).parent.name for image in analysis["worst"]} == {
        "part1",
        "part2",
    }
    run("train", "--resume", "--config-file", done.folder / "config.yaml", {"SOLVER.MAX_ITER": 2})
    assert saved(done.folder / "model_0000001.pth")["training"]["iteration"] == 1


def test_a_photo_that_is_labelled_twice_takes_the_later_labels(unsplit, tmp_path):
    shutil.copytree(unsplit, tmp_path / "later")
    with edited(tmp_path / "later/annotations.json") as content:
        content["images"] = content["images"][:5]
        content["annotations"] = [
            {"image_id": n, "category_id": 1, "bbox": [1, 2, 3, 4]} for n in range(1, 6)
        ]
    names = detr_d2.register_dataset("twice", [unsplit, tmp_path / "later"])
    dicts = [entry for name in names.values() for entry in DatasetCatalog.get(name)]
    assert len(dicts) == 40
    assert sum([a["bbox"] for a in d["annotations"]] == [[1, 2, 4, 6]] for d in dicts) == 5


def test_copies_are_known_among_frames_that_are_all_alike(tmp_path):
    rng = np.random.default_rng(0)
    stills = [draw_scene(rng, 128, 192)[0] for _ in range(4)]
    frames = [noisy(still, rng) for still in stills for _ in range(6)]
    write_frames(tmp_path / "data", frames, [[20, 20, 40, 40]] * 24)
    smaller = [np.array(Image.fromarray(frame).resize((144, 96))) for frame in frames]
    write_frames(tmp_path / "copies", smaller, [[15, 15, 30, 29]] * 24)
    done = detr_d2.train(
        tmp_path / "data", output=tmp_path / "run", overrides=QUICK | {"DATASETS.TEST": ()}
    )
    with pytest.raises(detr_d2.UserError, match="trained on every image"):
        detr_d2.evaluate(done.weights, tmp_path / "copies")
