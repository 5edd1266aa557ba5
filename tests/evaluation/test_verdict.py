import shlex
import shutil
from itertools import pairwise
from pathlib import Path

import pytest

import detr_d2
from detr_d2.evaluation.run_files import RunFiles
from detr_d2.evaluation.verdict import judge
from detr_d2.files import read_json
from detr_d2.labelling.selection import read_labelled
from detr_d2.modeling.operating_point import OperatingPoint
from detr_d2.visualization.report import write_report
from tests.data.test_negatives import write_empty_scenes
from tests.evaluation.test_evaluation import score
from tests.tiny import TINY, detections, edited, run


@pytest.fixture
def files(trained):
    return RunFiles.read(trained("boxes"))


def titles(files):
    return [finding.title for finding in judge(files).findings]


def history(aps, losses, steps=(20, 40, 60)):
    figures = {"bbox/AP": aps, "validation_loss": losses, "iteration": steps}
    return {key: dict(zip(steps, values, strict=True)) for key, values in figures.items()}


@pytest.mark.parametrize(
    ("aps", "losses", "title", "command"),
    [
        ((10, 20, 30), (3, 2, 1), "Still improving", "--resume SOLVER.MAX_ITER 120"),
        ((10, 30, 25), (3, 2, 2.5), "Overfitting", "select"),
        ((10, 30, 30.5), (3, 2, 2), "No longer improving", "--negatives"),
        ((10, 30, 25), (3, 2, 1.9), "No longer improving", "--negatives"),
    ],
)
def test_the_trend_decides_what_comes_next(files, aps, losses, title, command):
    files.history, files.results["bbox"]["AP50"] = history(aps, losses), 95
    assert title in titles(files) and command in judge(files).command


@pytest.mark.parametrize(
    ("aps", "losses", "title"),
    [
        ((57.4, 53.8), (9.0, 8.0), "Validation loss still falling"),
        ((57.4, 53.8), (9.0, 8.95), "No clear trend"),
        ((57.4, 53.8), None, "No clear trend"),
        ((57.4, 53.8), (9.0, 9.1), "No longer improving"),
        ((57.4, 30.0), (9.0, 8.0), "No longer improving"),
        ((53.8, 57.4), (9.0, 9.1), "No clear trend"),
        ((53.8, 57.4), (9.0, 8.0), "Still improving"),
        ((30.0, 57.4), None, "Still improving"),
    ],
)
def test_a_change_within_the_noise_is_judged_by_the_validation_loss(files, aps, losses, title):
    files.history = history(aps, losses or (0, 0), steps=(30, 60))
    files.history["bbox/AP_stderr"] = {30: 4.4, 60: 5.8}
    if losses is None:
        del files.history["validation_loss"]
    verdict = judge(files)
    assert title in titles(files) and f"{aps[1]} ± 5.8 at step 60" in str(verdict)
    is_improving = title in ("Still improving", "Validation loss still falling")
    assert ("--resume" in verdict.command) == is_improving


def test_a_run_records_the_standard_error_of_each_evaluation(files):
    assert files.history["bbox/AP_stderr"].keys() == files.history["bbox/AP"].keys()


def test_a_weak_model_that_no_longer_improves_needs_labels(files):
    files.history, files.results["bbox"]["AP50"] = history((10, 30, 30), (3, 2, 2)), 60
    assert shlex.split(judge(files).command)[1] == "select"


def test_classes_with_too_few_labels_are_named(files):
    assert "Too few labels" not in titles(files)
    files.setup["training"]["images_by_class"][1], files.analysis["objects"][2] = 4, 0
    assert "training images: square (4). Never validated: triangle." in str(judge(files))
    assert shlex.split(judge(files).command)[1] == "select"


def with_error(kind):
    """A predictor that is right but for one kind of error, on its first object."""

    def predict(record, classes):
        boxes = [list(item["bbox"]) for item in record["annotations"]]
        labels = [item["category_id"] for item in record["annotations"]]
        scores = [0.9 - record["image_id"] / 100] * len(boxes)
        x0, y0, x1, y1 = boxes[0]
        if kind == "wrong classes":
            labels[0] = (labels[0] + 1) % 3
        elif kind == "loose boxes":
            boxes[0][2] = x0 + (x1 - x0) / 3
        elif kind == "missed objects":
            boxes, labels, scores = (v[record["image_id"] % 2 :] for v in (boxes, labels, scores))
        else:
            boxes.append([x0, y0, x1, y1] if kind == "duplicates" else [0, 0, 1, 1])
            labels, scores = [*labels, labels[0]], [*scores, scores[0] - 0.001]
        return {"instances": detections(boxes, scores, labels)}

    return predict


@pytest.mark.parametrize(
    "kind", ["wrong classes", "loose boxes", "missed objects", "false alarms", "duplicates"]
)
def test_lost_ap_goes_to_the_error_that_lost_it(files, scenes, tmp_path, kind):
    labels, keeps_duplicates = scenes / "val/annotations.json", OperatingPoint()
    files.results = score(labels, "boxes", tmp_path, with_error(kind), keeps_duplicates)
    files.analysis = read_json(tmp_path / "analysis.json")
    lost = files.analysis["lost"]
    assert f"AP50 is lost mostly to {kind}" in titles(files)
    assert lost[kind] == pytest.approx(100 - files.results["bbox"]["AP50"]) == sum(lost.values())
    assert (files.analysis["wrong"] == 0) == (kind == "missed objects")


def test_duplicates_that_users_never_get_cost_no_ap(scenes, tmp_path):
    results = score(scenes / "val/annotations.json", "boxes", tmp_path, with_error("duplicates"))
    assert results["bbox"]["AP"] == 100 and read_json(tmp_path / "analysis.json")["wrong"] == 0


def test_the_advised_commands_run(scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(scenes, "my data")
    write_empty_scenes(Path("EMPTY_SCENES"), 6)
    run("train", "--data", "my data", TINY, OUTPUT_DIR="it's a run")
    files = RunFiles.read(Path("it's a run"))
    assert "Never tested on empty scenes" in titles(files)

    files.results["bbox"]["AP50"] = 100
    run(*shlex.split(judge(files).command)[1:])
    with_negatives = RunFiles.read(Path("it's a run-negatives"))
    assert "of 2 images without objects" in str(judge(with_negatives))

    files.history = history((1, 5), (2, 1), steps=(2, 4))
    run(*shlex.split(judge(files).command)[1:])
    assert max(RunFiles.read(files.folder).history["bbox/AP"]) == 8


def test_an_evaluation_is_told_to_count_false_alarms(trained, scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_empty_scenes(Path("EMPTY_SCENES"), 6)
    shutil.copytree(scenes / "val", "data/val")
    shutil.copytree(scenes / "val", "data/test")
    weights, size = trained("boxes") / "model_best.pth", {"INPUT.MIN_SIZE_TEST": 96}
    detr_d2.evaluate(weights, "data", split="test", output="scored", overrides=size)
    run(*shlex.split(judge(RunFiles.read(Path("scored"))).command)[1:])
    first, second = (RunFiles.read(Path(name)) for name in ("scored", "scored-negatives"))
    assert (first.analysis["negatives"], second.analysis["negatives"]) == (0, 6)
    assert second.results == first.results and "test" in second.setup["validation"]
    assert second.setup["settings"]["INPUT.MIN_SIZE_TEST"] == "96"


def test_the_advised_selection_skips_all_labelled_photos(scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    split = {"DATASETS.TEST": scenes / "val", "SOLVER.MAX_ITER": 1}
    run("train", "--data", scenes / "train", TINY | split, OUTPUT_DIR=".")
    run("train", "--config-file", "config.yaml", OUTPUT_DIR="again")
    for folder in (".", "again"):
        words = shlex.split(judge(RunFiles.read(Path(folder))).command)
        given = [Path(word) for flag, word in pairwise(words) if flag == "--data"]
        labelled = read_labelled(given)
        assert words[1] == "select" and len(labelled[1]) + len(labelled[2]) == 22


def test_the_page_names_its_subject_and_shows_scores_and_masks(trained, scenes, tmp_path):
    folder = trained("masks")
    page = (folder / "report.html").read_text()
    assert page.index("Verdict") < page.index("Results") and "mask AP" in page
    for fact in (folder / "model_best.pth", scenes / "train", "12 images, 36 objects", "MASK_ON"):
        assert str(fact) in page

    shutil.copytree(scenes / "val", tmp_path / "val")
    with edited(tmp_path / "val/annotations.json") as content:
        del content["annotations"][0]
    detr_d2.evaluate(folder / "model_best.pth", tmp_path / "val", output=tmp_path)
    page = write_report([tmp_path]).read_text()
    with edited(tmp_path / "inference/analysis.json") as analysis:
        marks = [mark for image in analysis["worst"] for mark in image["marks"]]
        scores = [mark["score"] for mark in marks if mark["kind"] != "missed"]
        assert scores and all(f" {score:.2f}</text>" in page for score in scores)
        for mark in marks:
            del mark["mask"]
    assert write_report([tmp_path]).read_text() != page


def test_a_folder_from_before_the_verdict_still_gets_its_report(trained, tmp_path):
    shutil.copytree(trained("boxes"), tmp_path / "run", ignore=shutil.ignore_patterns("setup.*"))
    with edited(tmp_path / "run/inference/analysis.json") as analysis:
        for key in analysis.keys() - "classes threshold f1 precision confusion worst".split():
            del analysis[key]
    run("report", tmp_path / "run")
    page = (tmp_path / "run/report.html").read_text()
    assert "Confusions" in page and "Verdict" not in page
