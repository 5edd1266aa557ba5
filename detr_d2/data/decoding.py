"""From an image file to upright pixels at the file's own depth.

Pillow decodes what has 8 bits. It would cut deeper colour to its high byte, so OpenCV and tifffile
decode that.
"""

import io
import logging
import math
import struct
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import PREFIXES as TIFF_PREFIXES

from detr_d2.errors import UserError

MAX_PIXELS = 175_000_000
MAX_ASPECT = 500  # a thinner image would be resized to nothing
# PIL would also open EPS, by running Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM", "AVIF")
# What the decoders raise on a damaged file.
_DAMAGE = (
    *(OSError, EOFError, SyntaxError, ValueError, TypeError, LookupError, ArithmeticError),
    *(RuntimeError, struct.error, zlib.error, cv2.error),
)
_JPEG_END = b"\xff\xd9"
_LAST_BLOCK_ROWS = 17  # a JPEG's blocks are up to 16 pixels high, and their colour bleeds by one
_Tag = ExifTags.Base
_SIGNED = 2  # a TIFF's SampleFormat
_TRANSPOSITIONS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
warnings.filterwarnings("ignore", "Corrupt EXIF data")  # it names no file, and the pixels are whole
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS applies
logging.getLogger("tifffile").addHandler(logging.NullHandler())  # or each odd tag is printed


class Decoded(NamedTuple):
    pixels: np.ndarray  # upright; [H, W], or [H, W, C] for grey and alpha, RGB or RGBA
    stored: tuple[int, int]  # width and height before the EXIF orientation
    orientation: int
    format: str | None
    has_palette: bool = False
    software: object = None  # the program that wrote it


@contextmanager
def opened(path: str | Path) -> Iterator[BinaryIO]:
    """The file, with every way in which decoding it can fail turned into a `UserError`."""
    try:
        # Given a path, Pillow would map an uncompressed TIFF, and scramble a rotated one.
        with open(path, "rb") as file:
            yield file
    except Image.DecompressionBombError as error:
        raise UserError(f"{path} has more than {MAX_PIXELS:,} pixels; cut it up") from error
    except Image.UnidentifiedImageError as error:
        raise UserError(
            f"{path} is not a readable image. Save it as one of {', '.join(_FORMATS)}"
        ) from error
    except _DAMAGE as error:
        raise UserError(f"{path} is not a readable image: {error}") from error


def decode(file: BinaryIO, shrink_to: int = 0, high_byte: bool = False) -> Decoded:
    """A JPEG may come smaller, down to sides of `shrink_to`. `high_byte` cuts colour to 8 bits."""
    try:
        image: Image.Image = Image.open(file, formats=_FORMATS)
    except Image.UnidentifiedImageError:
        file.seek(0)
        if file.read(4) not in TIFF_PREFIXES:
            raise
        return _decode_tiff(file)  # such as colour in floats
    _check_size(file, *image.size)
    is_deep = not high_byte and _has_over_8_bits(image)
    if is_deep and image.format == "TIFF":
        return _decode_tiff(file)

    exif = _read_exif(image)
    orientation, stored = _orientation(exif.get(_Tag.Orientation)), image.size
    if image.format == "TIFF":  # its `size` is the upright one
        stored = exif[_Tag.ImageWidth], exif[_Tag.ImageLength]
    facts = stored, orientation, image.format, image.mode == "P", exif.get(_Tag.Software)
    if is_deep and image.mode.startswith("RGB"):
        return Decoded(turn_upright(_decode_with_opencv(file), orientation), *facts)

    if shrink_to:
        image.draft(None, (shrink_to, shrink_to))
    try:
        image.load()
    except OSError:
        if image.format not in ("JPEG", "MPO"):
            raise
        image = _completed_jpeg(file)
    if image.format == "TIFF" and image.mode == "RGBA":
        _check_alpha(file, np.asarray(image.getchannel("A")))
    image = upright_image(image)
    return Decoded(pixels_of(image), *facts)


def declared_pixels(path: str) -> int:
    """From the header alone. If Pillow cannot tell, the most that an image may have."""
    try:
        with opened(path) as file:
            return math.prod(Image.open(file, formats=_FORMATS).size)
    except UserError:
        return MAX_PIXELS


def pixels_of(image: Image.Image) -> np.ndarray:
    if image.mode.startswith(("I", "F")):  # PIL's own conversion would clip these at 255
        return np.asarray(image)
    mode = "RGBA" if image.has_transparency_data else "RGB"
    return np.array(image if image.mode == mode else image.convert(mode))


def opaque_value(dtype: np.dtype) -> float:
    return 1 if dtype.kind == "f" else np.iinfo(dtype).max


def upright_image(image: Image.Image) -> Image.Image:
    """Pillow's `exif_transpose` also rewrites the EXIF data, which fails on a camera's odd tag."""
    image.load()  # which turns a TIFF, and drops its orientation
    method = _TRANSPOSITIONS.get(_orientation(_read_exif(image).get(_Tag.Orientation)))
    return image if method is None else image.transpose(method)


def turn_upright(array: np.ndarray, orientation: int) -> np.ndarray:
    """Apply an EXIF orientation to [H, W, ...]."""
    swap, mirror_x, mirror_y = orientation_steps(orientation)
    array = array.swapaxes(0, 1) if swap else array
    return array[:: -1 if mirror_y else 1, :: -1 if mirror_x else 1]


def orientation_steps(orientation: int) -> tuple[bool, bool, bool]:
    """Whether to swap the axes, then mirror x, then mirror y."""
    return orientation >= 5, orientation in (2, 3, 6, 7), orientation in (3, 4, 7, 8)


def _read_exif(image: Image.Image) -> Image.Exif:
    try:
        return image.getexif()
    except (SyntaxError, struct.error):
        return Image.Exif()


def _orientation(tag: Any) -> int:
    return int(tag) if tag in range(1, 9) else 1


def _check_size(file: BinaryIO, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if max(width, height) > MAX_ASPECT * min(width, height):
        raise UserError(f"{file.name} is over {MAX_ASPECT} times as long as it is wide; cut it up")


def _check_alpha(file: BinaryIO, band: np.ndarray) -> None:
    """Programs declare any last band of a TIFF as alpha. True alpha is mostly all or nothing."""
    is_opaque = band == opaque_value(band.dtype)
    if not is_opaque.any() or (is_opaque | (band == 0)).mean() < 0.5:
        raise _too_many_channels(file, "a last channel that is not transparency (infrared?)")


def _too_many_channels(file: BinaryIO, what: str) -> UserError:
    return UserError(f"{file.name} has {what}; save it with the 1 or 3 channels to detect in")


def _has_over_8_bits(image: Any) -> bool:
    if image.format == "TIFF":
        is_deep = image.mode != "CMYK" and max(image.tag_v2.get(_Tag.BitsPerSample, (1,))) > 8
        return is_deep or _SIGNED in image.tag_v2.get(_Tag.SampleFormat, ())
    if image.format == "PPM":
        return image.mode == "RGB" and image.tile[0].args[-1] == 65535  # its maximum value
    return image.format == "PNG" and any(";16" in tile.args for tile in image.tile)


def _decode_with_opencv(file: BinaryIO) -> np.ndarray:
    file.seek(0)
    pixels = cv2.imdecode(np.frombuffer(file.read(), np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise ValueError("it is damaged, or compressed in an unusual way")
    if pixels.ndim == 3:
        pixels[:, :, [0, 2]] = pixels[:, :, [2, 0]]  # from BGR
    return pixels


def _decode_tiff(file: BinaryIO) -> Decoded:
    import tifffile

    file.seek(0)
    with tifffile.TiffFile(file) as tiff:
        page = tiff.pages.first
        stored, channels = (page.imagewidth, page.imagelength), page.samplesperpixel
        _check_size(file, *stored)
        colors = 3 if page.photometric == tifffile.PHOTOMETRIC.RGB or channels == 3 else 1
        if channels > colors + 1 or page.imagedepth > 1:
            raise _too_many_channels(file, f"{channels * page.imagedepth} channels")
        if page.dtype is None or page.dtype.kind not in "uif":
            raise ValueError("its pixels are neither integers nor floats")
        if max(page.databytecounts) > tiff.filehandle.size:
            raise ValueError("it is truncated; copy or download it again")
        orientation = _orientation(page.tags.valueof("Orientation"))
        in_planes = page.axes.startswith("S")
        try:
            pixels = page.asarray()
            pixels = turn_upright(np.moveaxis(pixels, 0, 2) if in_planes else pixels, orientation)
        except (ValueError, ImportError, NotImplementedError) as error:
            # By itself tifffile lacks LZW, the commonest compression. OpenCV mixes up planes.
            if in_planes:
                raise ValueError("save it uncompressed, or with Deflate") from error
            pixels = _decode_with_opencv(file)  # which turns a TIFF upright
        is_unspecified = page.extrasamples == (tifffile.EXTRASAMPLE.UNSPECIFIED,)
    if channels > colors and pixels.ndim == 3:
        if is_unspecified and colors == 3:
            pixels = pixels[:, :, :3]  # the file itself says that these are the picture
        else:
            _check_alpha(file, pixels[:, :, -1])
    return Decoded(pixels, stored, orientation, "TIFF")


def _completed_jpeg(file: BinaryIO) -> Image.Image:
    """A JPEG without its end, if no more than its last row of blocks is affected."""
    file.seek(0)
    content = file.read().rstrip(b"\xff")
    ended, padded = (
        Image.open(io.BytesIO(content + filler + _JPEG_END), formats=["JPEG"])
        for filler in (b"", bytes(range(1, 255)))
    )
    # The two differ from the place where the file's own data runs out.
    is_made_up = np.asarray(ended) != np.asarray(padded)
    if is_made_up[:-_LAST_BLOCK_ROWS].any():
        raise ValueError("it is truncated; copy or download it again")
    return ended
