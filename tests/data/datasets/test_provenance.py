"""An unchanged pre-label is never scored, and never replaces a person's labels."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import detr_d2
from detr_d2.api import make_config
from detr_d2.config.loading import load_config
from detr_d2.data import masks
from detr_d2.data.datasets.loading import load_data
from detr_d2.data.datasets.model_labels import Origin
from detr_d2.data.datasets.writing import WRITABLE, write_dataset
from detr_d2.data.scenes import write_scenes
from detr_d2.files import read_json, write_json
from detr_d2.recipe.resolve import resolve
from tests.data.datasets.writers import read
from tests.tiny import TINY, edited, finish, refusal, run, start

ORIGIN = Origin("pre-labels by model.pth, for a person to correct", awaits_correction=True)
MODEL_BOX = [10.25, 12.5, 40.75, 50.125]
IMAGE_COUNT = 12
FIRST_STEM = "scene_3_0001"


@pytest.fixture
def labelled(tmp_path):
    write_scenes(tmp_path / "labelled", IMAGE_COUNT, seed=3, size=(64, 96))
    return tmp_path / "labelled"


def write_prelabels(labelled, directory, format_name="labelme", **fields):
    """One box in each image but the last, in which the model found nothing."""
    data = load_data([str(labelled / "annotations.json")], [], "boxes")
    item = {"bbox": MODEL_BOX, "category_id": 0, "iscrowd": 0, "score": 0.9} | fields
    records = [record | {"annotations": [item], "is_predicted": True} for record in data.train]
    records[-1]["annotations"] = []
    write_dataset(directory, format_name, data.classes, {"": records}, ORIGIN)
    return directory


def move_first_box(directory, format_name):
    """By one pixel."""
    if format_name == "yolo":
        path = directory / f"labels/{FIRST_STEM}.txt"
        label, x, *rest = path.read_text().split()
        path.write_text(" ".join([label, str(float(x) + 1 / 96), *rest]))
    elif format_name == "labelme":
        with edited(directory / f"{FIRST_STEM}.json") as content:
            content["shapes"][0]["points"][0][0] += 1
    elif format_name == "coco":
        with edited(directory / "annotations.json") as content:
            content["annotations"][0]["bbox"][2] += 1
    else:
        with edited(directory / "tasks.json") as content:
            content[0]["predictions"][0]["result"][0]["value"]["x"] += 100 / 96


def remove_prelabels_from_mark(directory):
    """Leaves the mark that earlier releases wrote."""
    with edited(directory / ".detr-d2-labels.json") as content:
        del content["prelabels"], content["class_names"]


def list_stems(records):
    return sorted(Path(record["file_name"]).stem for record in records)


def list_corrected(directory, **choices):
    records = [r for entry in read(directory, **choices).records.values() for r in entry]
    assert len(records) == IMAGE_COUNT
    return list_stems(record for record in records if not record.get("is_predicted"))


def resolve_data(*directories, purpose="train", **overrides):
    cfg = make_config("detr_r50_finetune", TINY | overrides, data=directories)
    return resolve(cfg, purpose).data


def count_model_boxes(data):
    sets = (data.train, *data.tests.values())
    boxes = [item["bbox"] for records in sets for r in records for item in r["annotations"]]
    return sum(np.allclose(box, MODEL_BOX, atol=0.01) for box in boxes)


@pytest.mark.parametrize("format_name", WRITABLE)
def test_one_correction_leaves_the_others_prelabels_through_convert(
    labelled, tmp_path, format_name
):
    directory = write_prelabels(labelled, tmp_path / "round", format_name)
    assert list_corrected(directory) == []
    move_first_box(directory, format_name)
    assert list_corrected(directory) == [FIRST_STEM]
    assert not resolve_data(directory).tests
    for name in WRITABLE:  # each reads the one before
        run("convert", directory, "--output", tmp_path / name, "--format", name)
        directory = tmp_path / name
        assert list_corrected(directory) == [FIRST_STEM]


@pytest.mark.parametrize("format_name", WRITABLE)
def test_a_mask_smaller_than_its_box_stays_a_prelabel(labelled, tmp_path, format_name):
    mask = masks.encode(np.pad(np.ones((20, 15), np.uint8), [(20, 24), (20, 61)]))
    directory = write_prelabels(labelled, tmp_path / "round", format_name, segmentation=mask)
    assert list_corrected(directory) == []


def test_saving_again_and_renaming_classes_correct_nothing(labelled, tmp_path):
    directory = write_prelabels(labelled, tmp_path / "round", "coco")
    with edited(directory / "annotations.json") as content:
        first, second, _ = content["categories"]
        first["name"] = "renamed"
        content["annotations"][0]["category_id"] = second["id"]
        for item in content["annotations"]:
            item["bbox"] = [round(value, 1) for value in item["bbox"]]
    assert list_corrected(directory) == [FIRST_STEM]
    assert list_corrected(directory, keep=[second["name"]]) == [FIRST_STEM]
    assert list_corrected(directory, rename=[f"renamed={second['name']}"]) == [FIRST_STEM]


@pytest.mark.parametrize(
    "truncated_box", [[10, 12, 29, 37], [10, 12, 30, 38]], ids=["xywh", "xyxy"]
)
def test_casting_coordinates_to_int_corrects_nothing(labelled, tmp_path, truncated_box):
    directory = write_prelabels(
        labelled, tmp_path / "round", "coco", bbox=[10.99, 12.9, 40.8, 50.7]
    )
    with edited(directory / "annotations.json") as content:
        for item in content["annotations"]:
            item["bbox"], item["area"] = list(truncated_box), truncated_box[2] * truncated_box[3]
        content["annotations"][0]["bbox"][0] -= 1
    assert list_corrected(directory) == [FIRST_STEM]


def test_an_export_of_renamed_and_resized_images_keeps_its_prelabels(labelled, tmp_path):
    directory = write_prelabels(labelled, tmp_path / "round", "coco")
    (export := directory / "export").mkdir()
    content = read_json(directory / "annotations.json")
    for image in content["images"]:
        name = f"{Path(image['file_name']).stem}_jpg.rf.0a1b.jpg"
        Image.open(directory / image["file_name"]).resize((192, 128)).save(export / name)
        image |= {"file_name": name, "width": 192, "height": 128}
    for item in content["annotations"]:
        item["bbox"] = [2 * value for value in item["bbox"]]
    del content["annotations"][0]
    write_json(export / "labels.json", content)
    assert list_corrected(directory) == [f"{FIRST_STEM}_jpg.rf.0a1b"]


@pytest.mark.parametrize("format_name", WRITABLE)
def test_a_mark_with_only_file_hashes_is_recognised(labelled, tmp_path, format_name):
    directory = write_prelabels(labelled, tmp_path / "round", format_name)
    remove_prelabels_from_mark(directory)
    assert list_corrected(directory) == []
    move_first_box(directory, format_name)
    has_file_per_image = format_name in ("labelme", "yolo")
    assert list_corrected(directory) == ([FIRST_STEM] if has_file_per_image else [])
    (directory / "REVIEWED").touch()
    assert len(list_corrected(directory)) == IMAGE_COUNT


def test_the_review_file_names_some_images_or_means_all(labelled, tmp_path, capsys):
    directory = write_prelabels(labelled, tmp_path / "round")
    run("check", directory, TINY)
    assert f"create the empty file {directory / 'REVIEWED'}" in capsys.readouterr().out
    (directory / "REVIEWED").write_text(f"{FIRST_STEM}.jpg\n\n")
    assert list_corrected(directory) == [FIRST_STEM]
    (directory / "REVIEWED").write_text("typo.jpg\n")
    assert "typo.jpg" in refusal(capsys, "check", directory, TINY)
    (directory / "REVIEWED").write_text("")
    assert [len(records) for records in resolve_data(directory).tests.values()] == [4]
    run("convert", directory, "--output", tmp_path / "copy")
    assert len(list_corrected(tmp_path / "copy")) == IMAGE_COUNT


def test_only_a_persons_images_are_held_out(labelled, tmp_path):
    write_scenes(tmp_path / "other", 30, seed=4, size=(64, 96))
    data = resolve_data(labelled, write_prelabels(tmp_path / "other", tmp_path / "round"))
    [held_out] = data.tests.values()
    assert len(held_out) >= 4 and len(held_out) + len(data.train) == IMAGE_COUNT + 30
    assert all(stem.startswith("scene_3") for stem in list_stems(held_out))


def test_evaluation_scores_only_corrected_images(trained, labelled, tmp_path):
    weights = trained("boxes") / "model_best.pth"
    directory = write_prelabels(labelled, tmp_path / "round")
    with pytest.raises(detr_d2.UserError, match=r"12 are unchanged pre-labels.*REVIEWED"):
        detr_d2.evaluate(weights, directory, overrides={"TEST.SCORE_SEEN_IMAGES": True})
    move_first_box(directory, "labelme")
    assert detr_d2.evaluate(weights, directory)["left_out"]["prelabels"] == IMAGE_COUNT - 1


@pytest.mark.parametrize("order", ["labelled round", "round labelled", "."])
@pytest.mark.parametrize("format_name", WRITABLE)
def test_a_persons_labels_win_in_any_order(labelled, tmp_path, order, format_name):
    write_prelabels(labelled, tmp_path / "round", format_name)
    data = resolve_data(*(tmp_path / name for name in order.split()))
    assert len(data.train) + sum(map(len, data.tests.values())) == IMAGE_COUNT
    assert data.tests and count_model_boxes(data) == 0


@pytest.mark.parametrize("purpose", ["train", "check"])
@pytest.mark.parametrize("split", ["val", "test"])
def test_prelabels_of_scored_photos_are_not_trained_on(labelled, scenes, tmp_path, split, purpose):
    directory = write_prelabels(labelled, tmp_path / "round")
    shutil.copytree(scenes / "train", tmp_path / "data/train")
    shutil.move(labelled, tmp_path / "data" / split)
    data = resolve_data(tmp_path / "data", directory, purpose=purpose)
    assert count_model_boxes(data) == 0
    assert not any(reasons.get("seen") for reasons in data.left_out.values())
    assert any(str(directory / f"{FIRST_STEM}.jpg") in note for note in data.notes)


def test_a_runs_config_file_still_reserves_the_test_split(labelled, scenes, tmp_path):
    directory = write_prelabels(labelled, tmp_path / "round")
    shutil.copytree(scenes, tmp_path / "data")
    shutil.move(labelled, tmp_path / "data/test")
    cfg = make_config("detr_r50_finetune", TINY, data=[tmp_path / "data", directory])
    (path := tmp_path / "config.yaml").write_text(resolve(cfg, "train").cfg.dump())
    # A new process would read the data again.
    code = "import sys; from tests.data.datasets.test_provenance import *; "
    code += "print('boxes', count_model_boxes(resolve(load_config(sys.argv[1]), 'train').data))"
    assert load_config(path).DATASETS.RESERVED
    assert "boxes 0" in finish(start("-c", code, path))


def test_a_run_resumed_without_validation_reports_no_earlier_score(scenes, tmp_path):
    command = ["train", "--data", scenes, "--resume", TINY, {"OUTPUT_DIR": tmp_path}]
    run(*command)
    run(*command, {"SOLVER.MAX_ITER": 5, "DATASETS.TEST": ()})
    assert not (tmp_path / "results.json").exists() and not (tmp_path / "inference").exists()
    assert "bbox" in read_json(tmp_path / "results.1.json")
