import itertools
import os
import resource
from fractions import Fraction

import numpy as np
import pytest

from detr_d2 import Predictor, UserError
from detr_d2.data.scenes import draw_scene
from detr_d2.files import read_json
from detr_d2.inference.inputs import find_inputs
from detr_d2.inference.journal import PredictionJournal
from detr_d2.inference.video import DamagedVideo, VideoWriter, read_video, writing_video
from tests.tiny import refusal, run

av = pytest.importorskip("av")
CODECS = {
    ".mp4": "h264",
    ".mkv": "h264",
    ".avi": "mpeg4",
    ".webm": "libvpx",
    ".mpg": "mpeg2video",
    ".ts": "h264",
    ".wmv": "wmv2",
    ".flv": "flv",
}


def write_clip(path, frames=12, rate=25, size=(64, 96), rotation=0):
    rng = np.random.default_rng(0)
    images = [draw_scene(rng, *size)[0] for _ in range(frames)]
    options = {"movflags": "+faststart"} if path.suffix == ".mp4" else {}
    with av.open(str(path), "w", container_options=options) as container:
        stream = container.add_stream(CODECS.get(path.suffix, "h264"), rate, options={"g": "5"})
        stream.codec_context.height, stream.codec_context.width = size
        if rotation:
            stream.set_display_rotation(rotation)
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, format="rgb24")))
        container.mux(stream.encode(None))
    return images


def spoil_middle(path):
    content = bytearray(path.read_bytes())
    start, length = len(content) * 2 // 5, len(content) // 12
    content[start : start + length] = bytes(length)
    path.write_bytes(content)


@pytest.fixture
def command(trained, tmp_path):
    weights = trained("masks") / "model_final.pth"
    return [
        "predict",
        "--weights",
        weights,
        "--threshold",
        0,
        "--output",
        tmp_path / "out",
        "--input",
    ]


@pytest.mark.parametrize("suffix", CODECS)
def test_a_sound_video_is_read_whole(tmp_path, suffix):
    write_clip(tmp_path / f"a{suffix}")
    frames = list(read_video(str(tmp_path / f"a{suffix}")))
    assert [frame.number for frame in frames] == list(range(12))
    assert [frame.seconds for frame in frames] == pytest.approx(np.arange(12) / 25, abs=1e-3)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi"])
@pytest.mark.parametrize("is_cut", [False, True])
def test_damage_is_passed_and_reported(tmp_path, suffix, is_cut):
    path, frames = tmp_path / f"a{suffix}", []
    write_clip(path, 100)
    os.truncate(path, path.stat().st_size * 9 // 10) if is_cut else spoil_middle(path)
    with pytest.raises(DamagedVideo, match="frames could be read"):
        frames.extend(read_video(str(path)))
    assert 70 < len(frames) < 100


def test_predict_keeps_the_readable_frames_and_fails(command, tmp_path, capsys):
    write_clip(tmp_path / "a.mp4", 60)
    spoil_middle(tmp_path / "a.mp4")
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile a.mp4\n")
    for flags in ([], ["--resume"]):
        said = refusal(capsys, *command, tmp_path / "*.mp4", *flags)
        assert "a.mp4 is damaged" in said and "list.mp4 is not a readable video" in said
    numbers = {entry["frame"] for entry in read_json(tmp_path / "out/predictions.json")}
    assert 45 < len(numbers) < 60 and max(numbers) == 59
    assert len(list(read_video(str(tmp_path / "out/a.mp4")))) == len(numbers)


def test_odd_names_and_rates_give_a_video_that_browsers_play(command, tmp_path):
    write_clip(tmp_path / "a.mp4", 8, Fraction(67123, 1000))
    name = os.fsdecode(b"caf\xe9.mp4")
    content = (tmp_path / "a.mp4").read_bytes().replace(b"Lavf", b"\xe9avf")  # in its metadata too
    (tmp_path / name).write_bytes(content)
    run(*command, tmp_path / name)
    written = (tmp_path / "out" / name).read_bytes()
    assert written.index(b"moov") < written.index(b"mdat")
    with av.open(str(tmp_path / "out" / name)) as container:
        stream = container.streams.video[0]
        assert (stream.codec_context.name, stream.codec_context.pix_fmt, stream.frames) == (
            "h264",
            "yuv420p",
            8,
        )
        assert float(stream.average_rate) == pytest.approx(67.123, abs=0.1)


def test_odd_sizes_uneven_times_and_colours_survive_writing(tmp_path):
    rgb, times = np.full((721, 1281, 3), (200, 40, 90), np.uint8), [0, 0.04, 0.5]
    with writing_video(tmp_path / "a.mp4", Fraction(25)) as writer:
        for seconds in times:
            writer.write(rgb, seconds)
    frames = list(read_video(str(tmp_path / "a.mp4")))
    assert [frame.seconds for frame in frames] == pytest.approx(times)
    assert np.abs(frames[0].rgb[:721, :1281] - rgb.astype(int)).max() <= 4


def test_a_failed_write_is_an_error(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with (
            pytest.raises(UserError, match="cannot be written"),
            writing_video(tmp_path / "a.mp4", Fraction(25)) as writer,
        ):
            for index in range(20):
                writer.write(np.random.randint(256, size=(128, 128, 3), dtype=np.uint8), index / 25)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


def test_resume_goes_on_inside_a_video(command, tmp_path, monkeypatch):
    write_clip(tmp_path / "a.mp4")
    write, drawn = VideoWriter.write, []  # before compression, which is not reproducible

    def recorded(writer, rgb, seconds):
        drawn.append(rgb)
        write(writer, rgb, seconds)

    monkeypatch.setattr(VideoWriter, "write", recorded)
    run(*command, tmp_path / "a.mp4", "--output", tmp_path / "whole")
    add, calls = PredictionJournal.add, itertools.count()

    def interrupted(*arguments, **options):
        if next(calls) == 7:
            raise KeyboardInterrupt
        add(*arguments, **options)

    monkeypatch.setattr(PredictionJournal, "add", interrupted)
    with pytest.raises(SystemExit):
        run(*command, tmp_path / "a.mp4")
    assert len(read_json(tmp_path / "out/predictions.json")) == 70
    run(*command, tmp_path / "a.mp4", "--resume")
    entries = read_json(tmp_path / "out/predictions.json")
    assert [entry["frame"] for entry in entries] == np.repeat(range(12), 10).tolist()
    assert np.array_equal(drawn[-12:], drawn[:12])
    assert len(list(read_video(str(tmp_path / "out/a.mp4")))) == 12


def test_the_predictor_streams_upright_frames(trained, tmp_path):
    path = str(tmp_path / "phone.mp4")
    images = write_clip(tmp_path / "phone.mp4", 3, rotation=-90)  # to be turned clockwise
    predictor = Predictor(trained("boxes") / "model_final.pth", threshold=0)
    outputs = list(predictor.stream(path))
    assert [(o["file_name"], o["frame"]) for o in outputs] == [(path, 0), (path, 1), (path, 2)]
    assert np.abs(outputs[1]["image"] - np.rot90(images[1], -1).astype(int)).mean() < 10
    assert predictor.draw(outputs[1]).size == (64, 96)
    assert [sorted(o) for o in predictor(path)] == [
        ["file_name", "frame", "instances", "seconds"]
    ] * 3


def test_a_cameras_raw_stream_is_a_video(tmp_path):
    write_clip(tmp_path / "a.h264")
    assert find_inputs([str(tmp_path)]).files == [str(tmp_path / "a.h264")]
    assert [frame.number for frame in read_video(str(tmp_path / "a.h264"))] == list(range(12))
