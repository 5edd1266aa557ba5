import shutil

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import arrays
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

from detr_d2 import Predictor
from detr_d2.data import masks
from detr_d2.data.datasets.writing import WRITABLE
from detr_d2.files import read_json, write_json
from detr_d2.inference.journal import PredictionJournal
from detr_d2.labelling.prelabels import outline
from tests.data.datasets.writers import read
from tests.tiny import refusal, run


@pytest.fixture
def predict(trained, scenes, tmp_path):
    (photos := tmp_path / "photos").mkdir()
    for photo in sorted(scenes.glob("val/*.jpg"))[:3]:
        shutil.copy(photo, photos)

    def words(task="boxes", threshold=0.05):
        weights = trained(task) / "model_final.pth"
        return "predict", "--weights", weights, "--input", photos, "--threshold", threshold

    return words


def objects(folder, task="boxes"):
    reading = read(folder, task)
    records = sorted(*reading.records.values(), key=lambda record: record["image_id"])
    return [item for record in records for item in record["annotations"]], reading


@pytest.mark.parametrize("format_name", WRITABLE)
def test_a_format_has_the_detections_of_the_default(predict, tmp_path, format_name):
    run(*predict(), "--output", tmp_path / "plain", "--no-draw")
    run(*predict(), "--output", tmp_path / "set", "--format", format_name)
    entries = read_json(tmp_path / "plain/predictions.json")
    found, reading = objects(tmp_path / "set")
    assert entries
    for item, entry in zip(found, entries, strict=True):
        x, y, width, height = entry["bbox"]
        assert item["bbox"] == pytest.approx([x, y, x + width, y + height], abs=0.01)
        assert reading.classes[item["category_id"]].name == entry["category_name"]
    assert not list((tmp_path / "set").glob(".partial*"))
    assert "3 images" in reading.notes[0] and "are unchanged" in reading.notes[0]


@pytest.mark.parametrize(
    ("task", "format_name"), [("panoptic", "coco"), *(("masks", name) for name in WRITABLE)]
)
def test_masks_are_polygons(predict, tmp_path, task, format_name):
    run(*predict(task), "--output", tmp_path / "set", "--format", format_name)
    found, _ = objects(tmp_path / "set", "masks")
    assert {type(item["segmentation"]) for item in found} == {list}


def test_pycocotools_loads_photos_without_detections_too(predict, tmp_path):
    words = predict(threshold=1)
    run(*words, "--output", tmp_path / "set", "--format", "coco")
    coco = COCO(tmp_path / "set/annotations.json")
    assert [(image["width"], image["height"]) for image in coco.imgs.values()] == [(96, 64)] * 3
    assert [category["name"] for category in coco.cats.values()] == Predictor(words[2]).class_names
    run(*words, "--output", tmp_path / "tasks", "--format", "labelstudio")
    assert not any("annotations" in task for task in read_json(tmp_path / "tasks/tasks.json"))


@pytest.mark.parametrize("format_name", WRITABLE)
def test_an_export_saved_beside_prelabels_replaces_them(predict, tmp_path, format_name):
    run(*predict(), "--output", folder := tmp_path / "round", "--format", format_name)
    export = {
        "images": [{"id": 1, "file_name": min(folder.rglob("*.jpg")).name}],
        "categories": [{"id": 1, "name": "corrected"}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [1, 2, 30, 40]}],
    }
    write_json(folder / "export.json", export)
    for class_list in (*folder.glob("data.yaml"), *folder.glob("labels.txt")):
        class_list.write_text(class_list.read_text() + "\n")
    found, reading = objects(folder)
    assert [item["bbox"] for item in found] == [[1, 2, 31, 42]]
    assert not any("model-labelled" in note for note in reading.notes)


def test_corrections_in_place_are_never_passed_over(predict, tmp_path):
    run(*predict(), "--output", folder := tmp_path / "round", "--format", "yolo")
    for file in folder.glob("labels/*.txt"):
        file.write_text("0 0.5 0.5 0.5 0.5\n")
    run("convert", folder, "--output", folder / "copy")
    found, reading = objects(folder / "data.yaml")
    assert [item["bbox"] for item in found] == [[24, 16, 72, 48]] * 3
    assert not any("model-labelled" in note for note in reading.notes)


def test_corrections_that_would_be_passed_over_stop_the_reading(predict, tmp_path, capsys):
    run(*predict(), "--output", folder := tmp_path / "round", "--format", "yolo")
    run("convert", folder, "--output", tmp_path / "copy")
    assert "are unchanged" in objects(tmp_path / "copy")[1].notes[0]

    shutil.make_archive(folder / "export", "zip", tmp_path / "copy")
    assert "unpack it there" in refusal(capsys, "check", folder)
    shutil.copy(*tmp_path.glob("copy/*/annotations.json"), folder)
    min(folder.glob("labels/*.txt")).write_text("0 0.5 0.5 0.5 0.5\n")
    assert "were edited" in refusal(capsys, "check", folder)


@pytest.mark.parametrize("format_name", WRITABLE)
def test_copies_of_oddly_named_photos_read_back(predict, tmp_path, format_name):
    for photo, name in zip(
        sorted(tmp_path.glob("photos/*")), [" x .JPG", "a\\b.jpg"], strict=False
    ):
        photo.rename(photo.with_name(name))
    run(*predict(), "--output", tmp_path / "set", "--format", format_name)
    assert len(*read(tmp_path / "set", "boxes").records.values()) == 3


def test_a_stopped_run_goes_on(predict, tmp_path, monkeypatch, capsys):
    run(*predict(), "--format", "coco", "--output", tmp_path / "whole")
    words = *predict(), "--format", "coco", "--output", tmp_path / "set"
    add = PredictionJournal.add

    def add_and_stop(*arguments):
        add(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(PredictionJournal, "add", add_and_stop)
        run(*words)
    run(*words, "--resume")
    assert "after 1 finished" in capsys.readouterr().out
    resumed, whole = (objects(tmp_path / name)[0] for name in ("set", "whole"))
    np.testing.assert_allclose(*([a["bbox"] for a in side] for side in (resumed, whole)), atol=0.01)


def test_a_video_is_no_dataset(predict, tmp_path, capsys):
    (clip := tmp_path / "photos/clip.mp4").touch()
    words = *predict(), "--format", "coco", "--output", tmp_path / "set"
    assert "is a video" in refusal(capsys, *words, "--input", clip)
    run(*words)
    assert "Leaving out 1 videos" in capsys.readouterr().out


def test_an_outline_is_short_keeps_holes_and_parts_and_drops_specks():
    mask = np.zeros((300, 400), np.uint8)
    cv2.circle(mask, (120, 150), 100, 1, -1)
    cv2.circle(mask, (120, 150), 40, 0, -1)
    mask[:50, 340:] = 1
    wanted = masks.encode(mask)
    mask[290, 390], mask[150, 40] = 1, 0
    polygons = outline(masks.encode(mask))
    assert len(polygons) == 2
    assert sum(map(len, polygons)) < 60
    assert coco_mask.iou([masks.to_rle(polygons, 300, 400)], [wanted], [0]) > 0.96


@given(arrays(bool, (7, 9)))
def test_any_mask_has_an_outline_inside_the_image(mask):
    polygons = outline(masks.encode(mask))
    assert bool(polygons) == mask.any()
    assert all(len(p) > 2 and (p >= 0).all() and (p <= (9, 7)).all() for p in polygons)
