"""Finding, checking and reading images. Pretraining, training and prediction all come here."""

import base64
import hashlib
import io
import os
import socket
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import batched, chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from detectron2.utils import comm
from PIL import Image

from detr_d2.data.decoding import Decoded, decode, opaque_value, opened, pixels_of
from detr_d2.data.fingerprints import fingerprint
from detr_d2.data.pixel_range import Levels, is_full_scale, measure_levels, to_8_bits
from detr_d2.errors import UserError
from detr_d2.progress import tracked

# HEIC cannot be read. It is listed so that the user hears of it.
_KINDS = "jpg jpeg jfif png bmp tif tiff webp gif avif ppm pgm heic heif"
SUFFIXES = tuple(f".{kind}" for kind in _KINDS.split())
DRAWING_MARK = "detr-d2 drawing"  # the EXIF Software of the pictures that we draw
_MOST_LABELS = 64
_is_shared = ContextVar("is_shared", default=False)


class ImageInfo(NamedTuple):
    stored: tuple[int, int]  # width and height before the EXIF orientation
    orientation: int
    levels: Levels | None  # darkest and brightest, if it has more than 8 bits
    fingerprint: bytes
    is_drawing: bool = False  # made by `predict`, `explain` or `check`
    is_label_map: bool = False  # a PNG that is plainly a mask

    @property
    def upright(self) -> tuple[int, int]:
        return (self.stored[1], self.stored[0]) if self.orientation >= 5 else self.stored


def walk(folder: Path, suffixes: tuple[str, ...] = SUFFIXES) -> Iterator[str]:
    """Files below a folder, in a fixed order, without hidden files and archive leftovers."""
    for parent, names in walk_folders(folder):
        for name in sorted(names):
            if name.lower().endswith(suffixes) and not name.startswith("."):
                yield os.path.join(parent, name)


def walk_folders(folder: Path) -> Iterator[tuple[str, list[str]]]:
    """Each folder once, with its files' names. Links are followed, unless they lead back up."""
    seen = {str(above) for above in folder.resolve().parents}
    for parent, folders, names in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        if real in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(f for f in folders if not f.startswith((".", "__MACOSX", "@eaDir")))
        yield parent, names


def read_image(
    path: str | Path, pixel_range: Sequence[float] = (), *, shrink_to: int = 0
) -> np.ndarray:
    """The upright RGB that every stage sees, uint8 [H, W, 3].

    Args:
        pixel_range: the values that are black and white in an image of more than 8 bits: a model's
            INPUT.PIXEL_RANGE. Without it, such an image is stretched between its own levels.
        shrink_to: lets a JPEG come smaller, and faster, down to sides of this length.
    """
    with opened(path) as file:
        pixels = decode(file, shrink_to, high_byte=is_full_scale(pixel_range)).pixels
    return to_rgb(pixels, pixel_range)


def to_rgb(image: Image.Image | np.ndarray, pixel_range: Sequence[float] = ()) -> np.ndarray:
    """uint8 [H, W, 3] from grey or RGB of any depth, with or without alpha."""
    color, alpha = _split_alpha(pixels_of(image) if isinstance(image, Image.Image) else image)
    if color.dtype != np.uint8:
        color = to_8_bits(color, pixel_range)
    rgb = np.ascontiguousarray(color) if color.ndim == 3 else np.dstack([color] * 3)
    if alpha is None:
        return rgb
    # As viewers show it: whatever lies under the alpha is unseen.
    layer = Image.fromarray(rgb)
    layer.putalpha(Image.fromarray(to_8_bits(alpha, (0, opaque_value(alpha.dtype)))))
    on_white = Image.alpha_composite(Image.new("RGBA", layer.size, "white"), layer)
    return np.array(on_white.convert("RGB"))


def probe(path: str) -> ImageInfo:
    """Decodes the image, so it raises a `UserError` wherever `read_image` would."""
    with opened(path) as file:
        decoded = decode(file, shrink_to=64)
        file.seek(0)
        content = file.read()
    color, _ = _split_alpha(decoded.pixels)
    levels = None if color.dtype == np.uint8 else measure_levels(color)
    return ImageInfo(
        decoded.stored,
        decoded.orientation,
        levels,
        fingerprint(content, to_rgb(decoded.pixels, levels or ())),
        is_drawing=decoded.software == DRAWING_MARK,
        is_label_map=_is_label_map(decoded),
    )


@contextmanager
def ranks_sharing_probes() -> Iterator[None]:
    """Inside it, every rank must make the same calls of `probe_all`."""
    token = _is_shared.set(True)
    try:
        yield
    finally:
        _is_shared.reset(token)


def probe_all(paths: Sequence[str]) -> list[ImageInfo | UserError]:
    if not _is_shared.get() or comm.get_world_size() == 1:
        return _probe_in_threads(paths)
    # Another machine has a copy of its own, which may be damaged elsewhere.
    job = socket.gethostname(), hashlib.sha256(os.fsencode("\0".join(paths))).digest()
    peers = [rank for rank, other in enumerate(comm.all_gather(job)) if other == job]
    shares = comm.all_gather(_probe_in_threads(paths[peers.index(comm.get_rank()) :: len(peers)]))
    return [shares[peers[index % len(peers)]][index // len(peers)] for index in range(len(paths))]


def _probe_in_threads(paths: Sequence[str]) -> list[ImageInfo | UserError]:
    def attempt(path: str) -> ImageInfo | UserError:
        try:
            return probe(path)
        except UserError as error:
            return UserError(str(error))  # its traceback would keep the pixels alive

    with ThreadPoolExecutor(4) as pool:
        # In chunks, since `map` queues all that it is given.
        infos = chain.from_iterable(pool.map(attempt, chunk) for chunk in batched(paths, 256))
        return list(tracked(infos, "Checking images", len(paths), "image"))


def thumbnail_uri(rgb: np.ndarray, side: int) -> str:
    """A small JPEG that a page can hold inline."""
    image, buffer = Image.fromarray(rgb), io.BytesIO()
    image.thumbnail((side, side))
    image.save(buffer, "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _split_alpha(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Grey [H, W] or RGB [H, W, 3], and the alpha [H, W] if there is one."""
    channels = pixels.shape[2] if pixels.ndim == 3 else 0
    color = pixels[:, :, 0] if channels in (1, 2) else pixels[:, :, :3] if channels else pixels
    return color, pixels[:, :, -1] if channels in (2, 4) else None


def _is_label_map(decoded: Decoded) -> bool:
    """A few values in flat patches, from a palette or on a background of about 0."""
    if decoded.format != "PNG":
        return False
    color, _ = _split_alpha(decoded.pixels)
    rows = np.atleast_3d(color[:: max(1, len(color) // 64)]).astype(np.int64)  # [rows, W, C]
    values = rows @ (1 << 16) ** np.arange(rows.shape[2])
    changes = np.count_nonzero(np.diff(values, axis=1))
    if changes > 0.2 * values.size or len(np.unique(values)) > _MOST_LABELS:
        return False
    return decoded.has_palette or bool(rows.max(axis=2).min() <= 3)  # trimaps count from 1 to 3
