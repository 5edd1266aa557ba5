"""Reading every frame that a video still has, and writing videos that browsers play."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from detr_d2.errors import UserError
from detr_d2.files import replacing

_KINDS = "mp4 avi mov mkv webm m4v mpg mpeg wmv flv ts mts m2ts 3gp ogv h264"
VIDEO_SUFFIXES = tuple(f".{kind}" for kind in _KINDS.split())
# FFmpeg would also take a playlist for a video, and open whatever that names.
_CONTAINERS = "mov,avi,matroska,mpeg,mpegts,mpegvideo,m4v,h264,hevc,asf,flv,ogg"
_TICK = Fraction(1, 90000)  # seconds
_BT_601 = 6  # what RGB is converted by; a browser that is not told guesses another for HD
_COMMENT = "detr-d2 drawing"  # in the metadata of the videos that we write
# Without a handler, Python would print FFmpeg's complaint about each damaged packet.
logging.getLogger("libav").addHandler(logging.NullHandler())


class VideoFrame(NamedTuple):
    number: int  # from 0; frames that are lost to damage leave a gap
    seconds: float  # since the first frame
    rate: Fraction  # the video's frames a second
    rgb: np.ndarray  # upright


class DamagedVideo(UserError):
    """Raised after the last readable frame."""


def is_video(file: str) -> bool:
    return file.lower().endswith(VIDEO_SUFFIXES)


def is_drawn_video(path: Path) -> bool:
    """Whether `writing_video` wrote the file."""
    import av

    with av.open(os.path.abspath(path), format="mp4") as container:
        return container.metadata.get("comment") == _COMMENT


def has_writer_settings(path: Path) -> bool:
    """Whether the file is encoded as by `VideoWriter`. x264's options are in its first packet."""
    import av

    with av.open(os.path.abspath(path), format="mp4") as container:
        stream, *other_streams = container.streams
        first_packet = bytes(next(container.demux(stream)))
        has_x264_options = b" subme=2 " in first_packet and b" crf=20.0 " in first_packet
        return has_x264_options and stream.time_base == _TICK and not other_streams


def read_video(file: str) -> Iterator[VideoFrame]:
    import av

    try:
        options = {"format_whitelist": _CONTAINERS}
        container = av.open(os.path.abspath(file), options=options)
    except av.FFmpegError as error:
        raise DamagedVideo(f"{file} is not a readable video: {error.strerror}") from error
    with container:
        stream: Any = container.streams.best("video")
        if stream is None or stream.codec_context is None:
            raise DamagedVideo(f"{file} has no video track that can be decoded")
        declared_rate = stream.average_rate or stream.guessed_rate or 25
        rate = Fraction(declared_rate.numerator, declared_rate.denominator)
        decoder = _Decoder(container, stream)
        count, number, seconds, start = 0, -1, float(-1 / rate), None
        for frame in decoder.frames():
            start = frame.time if start is None else start
            elapsed = 0 if frame.time is None else frame.time - start - seconds
            elapsed = elapsed if elapsed > 0 else float(1 / rate)
            number += max(1, round(elapsed * rate)) if decoder.is_damaged else 1
            count, seconds = count + 1, seconds + elapsed
            rgb = np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
            yield VideoFrame(number, max(0, seconds), rate, np.ascontiguousarray(rgb))
        if decoder.is_damaged or not count:
            declared = f" of {stream.frames}" if stream.frames > count else ""
            raise DamagedVideo(f"{file} is damaged: {count}{declared} frames could be read")


class _Decoder:
    """Goes on past damage, and notes it."""

    def __init__(self, container: Any, stream: Any) -> None:
        self.container, self.stream, self.is_damaged = container, stream, False

    def frames(self) -> Iterator[Any]:
        import av

        for packet in self._packets():
            try:
                frames = self.stream.decode(packet)
            except av.FFmpegError:
                self.is_damaged = True
                continue
            self.is_damaged |= any(frame.is_corrupt for frame in frames)
            yield from frames

    def _packets(self) -> Iterator[Any]:
        import av

        packets, count, last_tick = self.container.demux(self.stream), 0, 0
        try:
            while True:
                with _logged_errors() as errors:  # the only sign that Matroska skipped a part
                    packet = next(packets, None)
                self.is_damaged |= bool(errors) or (packet is not None and packet.is_corrupt)
                if packet is None:
                    break
                if packet.size:
                    count, last_tick = count + 1, packet.dts or 0
                    yield packet
        except av.FFmpegError:
            self.is_damaged = True
        # AVI's ticks are frames, and it counts those that the camera dropped, which have no packet.
        if self.container.format.name == "avi":
            self.is_damaged |= last_tick + 2 < self.stream.frames
        yield None  # asks for the frames that the decoder still holds


@contextmanager
def _logged_errors() -> Iterator[list[Any]]:
    import av.logging

    level, skips_repeats = av.logging.get_level(), av.logging.get_skip_repeated()
    av.logging.set_level(av.logging.ERROR)
    av.logging.set_skip_repeated(False)
    try:
        with av.logging.Capture() as errors:
            yield errors
    finally:
        av.logging.set_level(level)
        av.logging.set_skip_repeated(skips_repeats)


class VideoWriter:
    """H.264 in yuv420p. Use it through `writing_video`."""

    def __init__(self, container: Any, rate: Fraction) -> None:
        options = {"crf": "20", "preset": "veryfast"}
        self.container, self.last_tick = container, -1
        self.stream = container.add_stream("h264", rate.limit_denominator(1001), options=options)
        self.codec = self.stream.codec_context
        self.codec.pix_fmt, self.codec.colorspace, self.codec.time_base = "yuv420p", _BT_601, _TICK

    def write(self, rgb: np.ndarray, seconds: float) -> None:
        import av

        height, width = rgb.shape[:2]
        even = np.pad(rgb, [(0, height % 2), (0, width % 2), (0, 0)], "edge")  # for yuv420p
        if self.last_tick < 0:
            self.codec.height, self.codec.width = even.shape[:2]
        frame = av.VideoFrame.from_ndarray(even, format="rgb24")
        self.last_tick = max(self.last_tick + 1, round(seconds / _TICK))
        frame.pts, frame.time_base = self.last_tick, _TICK
        self.container.mux(self.stream.encode(frame))


@contextmanager
def writing_video(path: Path, rate: Fraction) -> Iterator[VideoWriter]:
    """An MP4 that is at `path` only once it is complete."""
    import av

    try:
        with replacing(path) as scratch:
            options = {"movflags": "+faststart"}  # plays before it has all been fetched
            container = av.open(os.path.abspath(scratch), "w", "mp4", container_options=options)
            try:
                container.metadata["comment"] = _COMMENT
                writer = VideoWriter(container, rate)
                yield writer
                container.mux(writer.stream.encode(None))
                container.close()
            finally:
                with suppress(av.FFmpegError):  # it would hide the first error
                    container.close()
    except av.FFmpegError as error:
        raise UserError(
            f"The video {path} cannot be written: {error.strerror}. Try --no-draw."
        ) from error
