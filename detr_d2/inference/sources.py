"""Whatever is given to a `Predictor`, as RGB arrays."""

import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import Image

from detr_d2.data.decoding import upright_image
from detr_d2.data.images import read_image, to_rgb
from detr_d2.errors import UserError
from detr_d2.inference.inputs import find_inputs
from detr_d2.inference.video import DamagedVideo, is_video, read_video

Picture = str | os.PathLike[str] | Image.Image | np.ndarray
ChannelOrder = Literal["RGB", "BGR"]


class Source(NamedTuple):
    rgb: np.ndarray
    origin: dict[str, Any]  # what its output says of where it came from


def is_one_image(images: object) -> bool:
    if isinstance(images, str | os.PathLike):
        return not (os.path.isdir(images) or is_video(os.fspath(images)))
    return images.ndim != 4 if isinstance(images, np.ndarray) else isinstance(images, Image.Image)


def read_sources(
    images: Any, channel_order: ChannelOrder | None, pixel_range: Sequence[float]
) -> Iterator[Source]:
    """A folder's unreadable files and a video's lost frames are warnings, so the rest is kept."""
    is_path = isinstance(images, str | os.PathLike)
    is_several = isinstance(images, Iterable) and not (is_path or is_one_image(images))
    for image in images if is_several else [images]:
        if not isinstance(image, str | os.PathLike):
            yield Source(as_rgb(image, channel_order, pixel_range), {})
        elif not Path(image).is_dir():
            yield from _read_file(os.fspath(image), pixel_range)
        else:
            for file in find_inputs([os.fspath(image)]).files:
                try:
                    yield from _read_file(file, pixel_range)
                except UserError as error:
                    warnings.warn(f"Skipped: {error}", stacklevel=2)


def as_rgb(
    image: Picture, channel_order: ChannelOrder | None, pixel_range: Sequence[float]
) -> np.ndarray:
    if isinstance(image, str | os.PathLike):
        return read_image(os.fspath(image), pixel_range)
    if isinstance(image, Image.Image):
        if path := _unread_file(image):
            return read_image(path, pixel_range)
        return to_rgb(upright_image(image), pixel_range)
    if not isinstance(image, np.ndarray):
        raise UserError(f"Give a path, a PIL image or a NumPy array, not a {type(image).__name__}.")
    is_grey = image.ndim == 2 or image.shape[2:] == (1,)
    if image.dtype.kind not in "uif" or not image.size or not (is_grey or image.shape[2:] == (3,)):
        raise UserError(
            f"An array must be [H, W, 3] or [H, W] of integers or floats, "
            f"not {image.dtype} {image.shape}."
        )
    if not is_grey and channel_order not in ("RGB", "BGR"):
        raise UserError('Say how the array is ordered: channel_order="RGB", or "BGR" from OpenCV.')
    is_reversed = not is_grey and channel_order == "BGR"
    return to_rgb(image[:, :, ::-1] if is_reversed else image, pixel_range)


def _unread_file(image: Any) -> str | None:
    """The file of an image that was only opened, which Pillow might cut to 8 bits or scramble."""
    is_unread = image.format in ("PNG", "TIFF", "PPM") and image.tile and not image.tell()
    return image.filename if is_unread and os.path.isfile(image.filename) else None


def _read_file(file: str, pixel_range: Sequence[float]) -> Iterator[Source]:
    if not is_video(file):
        yield Source(read_image(file, pixel_range), {"file_name": file})
        return
    frame = None
    try:
        for frame in read_video(file):
            where = {"file_name": file, "frame": frame.number, "seconds": frame.seconds}
            yield Source(frame.rgb, where | {"image": frame.rgb})
    except DamagedVideo as damage:
        if frame is None:
            raise
        warnings.warn(str(damage), stacklevel=2)
