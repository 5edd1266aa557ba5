import shutil
from pathlib import Path

import numpy as np
import pytest
from lxml import html
from PIL import Image

from detr_d2 import Predictor
from detr_d2.data.datasets.writing import WRITABLE
from detr_d2.data.images import walk
from detr_d2.files import read_json
from detr_d2.labelling import selection
from tests.data.datasets.writers import read
from tests.tiny import TINY, edited, refusal, run


@pytest.fixture
def select(teacher):
    return ["select", "--teacher", teacher["MODEL.TEACHER.WEIGHTS"]]


@pytest.fixture
def model(trained):
    return ["--weights", trained("boxes") / "model_final.pth"]


def contents(folder):
    return {Path(file).read_bytes() for file in walk(folder, (".jpg",))}


def test_the_first_round_has_photos_and_a_sheet_but_no_labels(select, scenes, tmp_path, capsys):
    photos = tmp_path / "photos"
    for folder, photo in zip("abc", sorted(scenes.glob("val/*.jpg")), strict=False):
        (photos / folder).mkdir(parents=True)
        shutil.copy(photo, photos / folder / "<b>x.jpg")
    shutil.copy(photo, photos / "copy.jpg")
    (photos / "broken.jpg").write_text("no image")
    run(*select, "--input", photos, "--count", 9, "--output", output := tmp_path / "round1")
    assert "Only 3 photos" in capsys.readouterr().out
    assert sorted(path.suffix for path in output.iterdir()) == [".html", ".jpg", ".jpg", ".jpg"]
    assert contents(output) == contents(photos) - {b"no image"}
    captions = [c.text_content() for c in html.parse(output / "selection.html").iter("figcaption")]
    assert len(captions) == 3
    assert sum("<b>x.jpg" in caption for caption in captions) >= 2
    assert "no labels" in refusal(capsys, "check", output)


def test_what_data_holds_is_skipped_under_any_name(select, scenes, tmp_path, capsys):
    shutil.copytree(scenes / "val", photos := tmp_path / "photos")
    Image.open(min(scenes.glob("train/*.jpg"))).save(photos / "again.png")
    run(*select, "--input", photos, "--data", scenes / "train", "--output", tmp_path / "round")
    assert contents(tmp_path / "round") == contents(scenes / "val")
    assert not list(tmp_path.glob("round/*.png"))  # nor are panoptic masks photos
    words = "--input", scenes / "val", "--data", scenes, "--output", tmp_path / "none"
    assert "already holds every photo" in refusal(capsys, *select, *words)


def test_of_a_photo_in_two_sizes_the_larger_is_taken(select, tmp_path):
    (photos := tmp_path / "photos").mkdir()
    for name in "bcd":
        blocks = Image.fromarray(np.random.randint(256, size=(8, 8, 3), dtype=np.uint8))
        blocks.resize((128, 128)).save(photos / f"{name}.jpg")
    blocks.resize((64, 64)).save(photos / "a.jpg")
    run(*select, "--input", photos, "--output", tmp_path / "round")
    assert {path.stem for path in tmp_path.glob("round/*.jpg")} == set("bcd")


def test_a_round_that_is_not_labelled_yet_is_not_handed_out_twice(select, scenes, tmp_path):
    common = *select, "--input", scenes / "val", "--count", 5, "--output"
    run(*common, tmp_path / "one")
    run(*common, tmp_path / "same")
    run(*common, tmp_path / "two", "--data", tmp_path / "one")
    assert contents(tmp_path / "same") == contents(tmp_path / "one")
    assert contents(tmp_path / "two") == contents(scenes / "val") - contents(tmp_path / "one")


def test_rounds_in_every_format_train_together(select, model, scenes, tmp_path, capsys):
    earlier = ["--data", scenes / "train"]
    for name in WRITABLE:
        words = "--count", 2, "--format", name, "--output", tmp_path / name, "--threshold", 0.05
        run(*select, *model, "--input", scenes, *earlier, *words)
        earlier += ["--data", tmp_path / name]
    assert "the model is unsure of" in capsys.readouterr().out
    run("train", *earlier, TINY, {"DATASETS.TEST": "()"}, OUTPUT_DIR=tmp_path / "run")
    log = capsys.readouterr().out
    assert "20 images" in log
    assert log.count("are model-labelled") == 4


def test_prelabels_are_those_of_predict(select, model, scenes, tmp_path):
    common = *model, "--input", min(scenes.glob("val/*.jpg")), "--threshold", 0.05, "--output"
    run(*select, *common, tmp_path / "a")
    run("predict", *common, tmp_path / "b", "--format", "coco")
    chosen, predicted = (read_json(tmp_path / name / "annotations.json") for name in "ab")
    assert chosen == predicted
    assert chosen["annotations"]


def test_a_reason_counts_the_prelabels(select, model, scenes, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(selection, "LOWEST_SCORE", 1e-4)
    monkeypatch.setattr(selection, "_SURE", 1)
    photo = min(scenes.glob("val/*.jpg"))
    scores = Predictor(model[1], threshold=1e-4, calibrated=False)(photo)["instances"].scores
    command = *select, *model, "--input", photo, "--raw-scores", "--threshold"
    run(*command, float(scores[1:3].mean()), "--output", tmp_path / "two")
    assert len(read_json(tmp_path / "two/annotations.json")["annotations"]) == 2
    assert "unsure of 2 of 2 pre-labels" in capsys.readouterr().out
    run(*command, 1, "--output", tmp_path / "none")
    assert "finds nothing in it" in capsys.readouterr().out


def test_a_rare_class_is_named(select, model, scenes, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(selection, "MOST_CANDIDATES", 4)
    shutil.copytree(scenes / "train", data := tmp_path / "data")
    with edited(data / "annotations.json") as content:
        rare = content["annotations"][0]["category_id"]
        content["annotations"][1:] = [a for a in content["annotations"] if a["category_id"] != rare]
    words = "--input", scenes / "val", "--data", data, "--count", 1, "--output", tmp_path / "round"
    run(*select, *model, *words)
    name = next(category.name for category in read(data).classes if category.id == rare)
    printed = capsys.readouterr().out
    assert f"it may show the rare {name}\n" in printed
    assert "Looking at 4 of 10 photos" in printed


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--count", 0], "--count must be"),
        (["--format", "voc"], "cannot be written"),
        (["--teacher", "nowhere"], "--teacher"),
        (["--data", "nowhere"], "There is no nowhere"),
    ],
)
def test_mistakes_leave_no_folder(select, scenes, tmp_path, capsys, words, message):
    assert message in refusal(
        capsys, *select, "--input", scenes, "--output", tmp_path / "r", *words
    )
    assert not (tmp_path / "r").exists()


def test_a_round_is_never_written_over(select, model, scenes, tmp_path, capsys):
    words = *model, "--input", scenes / "val", "--output", tmp_path, "--format", "labelme"
    run(*select, *words, "--count", 1)
    (labels := next(tmp_path.glob("scene*.json"))).write_text("corrected")
    for command in (select, ["predict"], ["predict", "--resume"]):
        assert "is in use" in refusal(capsys, *command, *words)
    assert "would be lost" in refusal(capsys, "predict", *words[:-2])
    assert labels.read_text() == "corrected"
