import errno
import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

import cv2
import pytest
from PIL import Image

from detr_d2.data import masks
from detr_d2.data.images import probe
from detr_d2.files import read_json
from detr_d2.inference import journal
from detr_d2.inference.output_folder import claiming
from tests.tiny import finish, refusal, run, start


@pytest.fixture
def photo(scenes):
    return min(scenes.glob("val/*.jpg"))


@pytest.mark.parametrize("task", ["boxes", "masks", "panoptic"])
def test_predict_on_folders_and_video(trained, photo, tmp_path, capsys, task):
    source, output = tmp_path / "in", tmp_path / "in/found"
    for name in ("a/x.jpg", "b/x.jpg", "b/x.png"):
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        Image.open(photo).save(source / name)
    (source / "bad.jpg").write_text("no image")
    writer = cv2.VideoWriter(str(source / "clip.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 5, (96, 64))
    for _ in range(3):
        writer.write(cv2.imread(str(photo)))
    writer.release()
    weights = trained(task) / "model_final.pth"
    for _ in range(2):  # the second run must not take the first one's pictures for photos
        run(
            "predict", "--weights", weights, "--input", source, "--output", output, "--threshold", 0
        )
    assert "bad.jpg" in capsys.readouterr().err
    assert len(list(output.rglob("*.jpg"))) == 3
    assert cv2.VideoCapture(str(output / "clip.avi.mp4")).get(cv2.CAP_PROP_FRAME_COUNT) == 3
    entries = read_json(output / "predictions.json")
    assert len({(entry["file_name"], entry.get("frame")) for entry in entries}) == 6
    names = ["disc", "square", "triangle", "sky", "grass"]
    assert all(names[entry["category_id"] - 1] == entry["category_name"] for entry in entries)
    if task != "boxes":
        assert masks.decode(entries[0]["segmentation"]).shape == (64, 96)


def test_predict_never_draws_over_photos(trained, photo, tmp_path, capsys):
    shutil.copy(photo, tmp_path)
    command = ["predict", "--weights", trained("boxes") / "model_final.pth", "--output", tmp_path]
    assert "holds input files" in refusal(capsys, *command, "--input", tmp_path)
    run(*command, "--input", max(photo.parent.glob("*.jpg")))
    assert "would be lost" in refusal(capsys, *command, "--input", photo)
    assert "is a file" in refusal(capsys, *command[:-1], tmp_path / photo.name, "--input", photo)
    assert (tmp_path / photo.name).read_bytes() == photo.read_bytes()


@pytest.fixture
def photos(scenes, tmp_path):
    (tmp_path / "in").mkdir()
    for path in scenes.glob("train/*.jpg"):
        shutil.copy(path, tmp_path / "in")
    return tmp_path / "in"


@pytest.fixture
def command(trained, photos):
    weights = trained("masks") / "model_final.pth"
    return ["predict", "--weights", weights, "--input", photos, "--threshold", 0, "--output"]


def names_in(output):
    return list(dict.fromkeys(e["file_name"] for e in read_json(output / "predictions.json")))


def assert_resumes_to_the_whole_result(command, output):
    kept = {
        path: path.stat().st_mtime_ns for path in (output / Path(n).name for n in names_in(output))
    }
    run(*command, output, "--resume")
    run(*command, output.with_name("whole"))
    resumed, whole = (
        read_json(f / "predictions.json") for f in (output, output.with_name("whole"))
    )
    assert [e["file_name"] for e in resumed] == [e["file_name"] for e in whole]
    assert [e["score"] for e in resumed] == pytest.approx([e["score"] for e in whole], abs=1e-4)
    assert all(path.stat().st_mtime_ns == time for path, time in kept.items())
    assert not list(output.glob(".partial-*"))


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_a_signal_keeps_what_is_finished(command, tmp_path, number, status):
    script = f"""
import os, sys
from detr_d2.cli.main import main
from detr_d2.inference.journal import PredictionJournal
add = PredictionJournal.add
def add_then_signal(journal, *arguments):
    add(journal, *arguments)
    if journal.steps[-1].images == 5:
        os.kill(os.getpid(), {int(number)})
PredictionJournal.add = add_then_signal
main(sys.argv[1:])
"""
    said = finish(start("-c", script, *command, tmp_path / "out"), status)
    assert len(names_in(tmp_path / "out")) == 5 and ("--resume" in said) == (status > 0)
    assert_resumes_to_the_whole_result(command, tmp_path / "out")


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
def test_a_write_that_is_cut_short_keeps_what_is_finished(command, tmp_path, monkeypatch, error):
    write_at, writes = journal._write_at, itertools.count()

    def cut_short(file, position, content):
        if b"file_name" in content and next(writes) == 3:
            write_at(file, position, content[:100])
            raise error
        return write_at(file, position, content)

    monkeypatch.setattr(journal, "_write_at", cut_short)
    with pytest.raises(SystemExit):
        run(*command, tmp_path / "out")
    assert len(names_in(tmp_path / "out")) == 3
    assert_resumes_to_the_whole_result(command, tmp_path / "out")


@pytest.mark.parametrize("written", [0, 2, 30, 10_000])
def test_a_kill_at_any_point_of_a_write_is_recovered(tmp_path, written):
    first, second, path = [{"n": 1}], [{"n": n} for n in range(20)], tmp_path / "predictions.json"
    killed = journal.PredictionJournal(tmp_path, {}, resume=False)
    killed.add("a.jpg", None, first)
    before = path.read_bytes()
    killed.add("b.jpg", None, second)
    cut = killed.steps[-1].start + written
    path.write_bytes(path.read_bytes()[:cut] + before[cut:])
    resumed = journal.PredictionJournal(tmp_path, {}, resume=True)
    assert resumed.is_finished("a.jpg") and resumed.is_finished("b.jpg") == (written > 1000)
    assert read_json(path) == first + second * (written > 1000)


def test_an_edited_result_is_never_replaced(command, tmp_path, capsys):
    output, path = tmp_path / "out", tmp_path / "out/predictions.json"
    run(*command, output)
    original = path.read_text()
    without_last_image = "\n".join(original.splitlines()[:-11]).rstrip(",") + "\n]\n"
    for edited in (original.replace('"score": 0', '"score": 1', 1), without_last_image, "[]"):
        path.write_text(edited)
        for flags in ([], ["--resume"]):
            assert "would be lost" in refusal(capsys, *command, output, *flags)
        assert path.read_text() == edited
    path.unlink()
    run(*command, output)
    assert path.read_text() == original


def test_resume_needs_the_same_options_and_redoes_changed_photos(command, photos, tmp_path, capsys):
    output, (first, *_, last) = tmp_path / "out", sorted(photos.iterdir())
    run(*command, output)
    assert "another --size" in refusal(capsys, *command, output, "--resume", "--size", 96)
    shutil.copy(first, last)
    run(*command, output, "--resume")
    entries = read_json(output / "predictions.json")
    assert len(entries) == 120 and entries[-10]["bbox"] == pytest.approx(
        entries[0]["bbox"], abs=0.02
    )


@pytest.mark.parametrize(
    ("flags", "option"),
    [
        (["--precision", "bf16"], "--precision"),
        (["--no-novelty-filter"], "--no-novelty-filter"),
        (["--raw-scores"], "--raw-scores"),
    ],
)
def test_resume_names_the_one_option_that_differs(trained, photo, tmp_path, capsys, flags, option):
    weights = trained("boxes") / "model_final.pth"
    command = "predict", "--weights", weights, "--input", photo, "--output", tmp_path
    run(*command, "--precision", "fp32")
    message = refusal(capsys, *command, "--precision", "fp32", "--resume", *flags)
    assert f"with another {option}. " in message


def test_resume_refuses_another_input_but_not_a_changed_directory(
    command, photos, photo, tmp_path, capsys
):
    run(*command, output := tmp_path / "out")
    first, second, *_ = expected = names_in(output)
    for other_input in (photo, first):
        message = refusal(capsys, *command, output, "--resume", "--input", other_input)
        assert "another --input" in message
    moved = photos.rename(tmp_path / "moved")
    assert "another --input" in refusal(capsys, *command, output, "--resume", "--input", moved)
    assert names_in(output) == expected

    moved.rename(photos)
    os.unlink(second)
    added = shutil.copy(photo, photos)
    run(*command, output, "--resume")
    assert names_in(output) == [*expected, added]


@pytest.mark.parametrize(
    ("size", "flags", "message"),
    [
        ((3000, 1), [], "times as long as it is wide"),
        ((14000, 13000), [], "175,000,000 pixels"),
        ((2200, 2200), ["--tile", 32], "over 4096 tiles"),
    ],
)
def test_a_photo_past_a_size_limit_is_an_error(
    trained, photo, tmp_path, capsys, size, flags, message
):
    Image.new("1", size, 1).save(large := tmp_path / "large.tif", compression="group4")
    model = "--weights", trained("boxes") / "model_final.pth", "--threshold", 0
    command = "predict", *model, *flags, "--input", large, photo, "--output"
    with pytest.raises(SystemExit, match="2"):
        run(*command, tmp_path / "out")
    printed = capsys.readouterr()
    assert "1 images exceed a limit" in printed.err and message in printed.err
    assert "unreadable" not in printed.out and names_in(tmp_path / "out") == [str(photo)]
    assert message in refusal(capsys, *command, tmp_path / "set", "--format", "coco")
    assert not (tmp_path / "set/annotations.json").exists()
    if not flags:
        assert "exceed a limit" in refusal(capsys, "explain", *command[1:], tmp_path / "why")


def test_a_second_run_at_the_same_time_is_refused(command, tmp_path, capsys):
    with claiming(tmp_path / "out", ()):
        assert "Another run is writing" in refusal(capsys, *command, tmp_path / "out")


def test_odd_names_loops_and_other_files(command, photos, photo, tmp_path, capsys):
    for name in ("x" * 250 + ".png", "x" * 249 + "y.png", "图" * 83 + ".jpg"):
        Image.open(photo).save(photos / name)
    (photos / "raw.dng").touch()
    (photos / "empty.jpg").touch()
    for name in ("loop", "another"):
        (photos / name).symlink_to(photos)
    run(*command, tmp_path / "out", "--input", photos / "**/*", photos / "loop/**/*.jpg")
    said = capsys.readouterr().out
    assert "in 15 images" in said and "1 unreadable" in said and "1 files are neither" in said
    pictures = list((tmp_path / "out").glob("*.jpg"))
    assert len(pictures) == 15 and all(probe(str(path)).is_drawing for path in pictures)
    assert not probe(str(photo)).is_drawing


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_memory_does_not_follow_pixels_times_masks(trained, photo, tmp_path):
    (tmp_path / "in").mkdir()
    Image.open(photo).resize((8660, 5774)).save(tmp_path / "in/0.jpg")
    for name in ("1.jpg", "2.jpg"):
        os.link(tmp_path / "in/0.jpg", tmp_path / "in" / name)
    script = """
import re, sys
from detr_d2.cli.main import main
import detr_d2.inference.files
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
before = peak()
main(sys.argv[1:])
print(peak() - before)
"""
    options = [
        "--input",
        tmp_path / "in",
        "--output",
        tmp_path / "out",
        "--threshold",
        0,
        "--device",
        "cpu",
    ]
    said = finish(
        start("-c", script, "predict", "--weights", trained("masks") / "model_final.pth", *options)
    )
    assert "30 detections in 3 images" in said
    assert int(said.split()[-1]) < 1_300_000  # kB; the dense masks alone would be 1.5 GB


def test_options_of_the_predictor_are_flags(command, tmp_path, monkeypatch):
    given = []
    monkeypatch.setattr("detr_d2.inference.files.predict_files", lambda *_: None)
    monkeypatch.setattr("detr_d2.inference.predictor.Predictor", lambda _, **kw: given.append(kw))
    run(*command, tmp_path)
    run(*command, tmp_path, "--no-one-per-object", "--raw-scores", "--no-novelty-filter")
    names = "one_per_object", "calibrated", "novelty_filter"
    assert [[kw[name] for name in names] for kw in given] == [[None, True, True], [False] * 3]
