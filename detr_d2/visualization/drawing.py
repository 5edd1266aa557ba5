"""Boxes, masks and names on a picture.

Detectron2's Visualizer goes through matplotlib: it takes longer than a small model does, is not
safe in threads, and reads `$` in a class name as mathematics.
"""

import colorsys
import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageDraw, ImageFont

from detr_d2.data.images import DRAWING_MARK
from detr_d2.data.masks import Rle, encode, run_lengths
from detr_d2.files import replacing
from detr_d2.visualization.fonts import drawable_name, fonts_for

Color = tuple[int, int, int]

_MASK_OPACITY = 120
_TINTS = 255  # a palette's entries, less one for no mask
_MAX_JPEG_SIDE = 65500


def class_color(index: int) -> Color:
    red, green, blue = colorsys.hsv_to_rgb(index * 0.618 % 1, 0.75, 1.0)
    return round(255 * red), round(255 * green), round(255 * blue)


def draw_entries(
    rgb: np.ndarray, entries: Sequence[dict[str, Any]], labels: Sequence[int]
) -> Image.Image:
    """Entries of predictions.json, best first. `labels` are their classes' indices."""
    picture = Image.fromarray(rgb)
    tint_masks(
        picture, [entry["segmentation"] for entry in entries if "segmentation" in entry], labels
    )
    for entry, label in reversed(list(zip(entries, labels, strict=True))):  # best on top
        name = drawable_name(entry["category_name"], entry["category_id"])
        if entry.get("isthing", True):
            x, y, width, height = entry["bbox"]
            _draw_box(picture, (x, y, x + width, y + height), f"{name} {entry['score']:.0%}", label)
        else:
            _draw_label(picture, _middle_pixel(entry["segmentation"]), name, class_color(label))
    return picture


def draw_objects(
    rgb: np.ndarray,
    boxes: Sequence[Sequence[float]],
    labels: Sequence[int],
    texts: Sequence[str],
    masks: Iterable[np.ndarray] = (),
) -> Image.Image:
    """Corner boxes, each with its class's index, a text, and perhaps a mask [H, W]."""
    picture = Image.fromarray(rgb)
    tint_masks(picture, [encode(mask) for mask in masks], labels)
    for box, label, text in reversed(list(zip(boxes, labels, texts, strict=True))):
        _draw_box(picture, box, drawable_name(text, label), label)
    return picture


def contact_sheet(
    pictures: Sequence[Image.Image], columns: int = 4, side: int = 400
) -> Image.Image:
    cells = [picture.copy() for picture in pictures]
    for cell in cells:
        cell.thumbnail((side, side))
    width, height = (max(cell.size[axis] for cell in cells) + 4 for axis in (0, 1))
    columns = min(columns, len(cells))
    rows = math.ceil(len(cells) / columns)
    sheet = Image.new("RGB", (columns * width, rows * height), "white")
    for index, cell in enumerate(cells):
        row, column = divmod(index, columns)
        sheet.paste(cell, (column * width + 2, row * height + 2))
    return sheet


def save_picture(picture: Image.Image, path: Path) -> None:
    """Marked in its metadata, so that it is never taken for a photo (`ImageInfo.is_drawing`)."""
    exif = Image.Exif()
    exif[ExifTags.Base.Software] = DRAWING_MARK
    picture.thumbnail((_MAX_JPEG_SIDE, _MAX_JPEG_SIDE))
    with replacing(path) as scratch:
        picture.save(scratch, exif=exif, quality=90)


def is_drawing(path: Path) -> bool:
    """Whether `save_picture` wrote the file."""
    with Image.open(path, formats=["JPEG", "PNG"]) as picture:
        return picture.getexif().get(ExifTags.Base.Software) == DRAWING_MARK


def tint_masks(
    picture: Image.Image, rles: Sequence[Rle], labels: Sequence[int], colors: Sequence[Color] = ()
) -> None:
    """All masks go into one map of tints, each at the cost of only the columns that it spans.

    `colors` has one for each label, in place of the classes' own.
    """
    if not rles:
        return
    tints = np.zeros(picture.width * picture.height, np.uint8)  # column by column, as RLE runs
    for rle, label in reversed(list(zip(rles, labels, strict=True))):
        runs = run_lengths(rle["counts"])  # outside, inside, outside, ...
        spanned = runs[1 : len(runs) // 2 * 2]
        is_inside = np.repeat(np.arange(len(spanned)) % 2 == 0, spanned)
        np.copyto(tints[runs[0] :][: len(is_inside)], label % _TINTS + 1, where=is_inside)
    layer = Image.fromarray(tints.reshape(picture.size)).transpose(Image.Transpose.TRANSPOSE)
    opacity = layer.point([0] + [_MASK_OPACITY] * _TINTS)
    colors = colors or [class_color(label) for label in range(_TINTS)]
    layer.putpalette([0, 0, 0, *chain(*colors)])
    picture.paste(layer, mask=opacity)


def _middle_pixel(rle: Rle) -> tuple[int, int]:
    """A pixel inside the mask, with half of its area on either side."""
    runs = run_lengths(rle["counts"])
    areas_so_far = runs[1::2].cumsum()
    run = 2 * int(areas_so_far.searchsorted(areas_so_far[-1] / 2)) + 1
    return divmod(int(runs[:run].sum() + runs[run] // 2), rle["size"][0])


def _draw_box(picture: Image.Image, box: Sequence[float], text: str, label: int) -> None:
    line_width = max(2, min(picture.size) // 300)
    ImageDraw.Draw(picture).rectangle(list(box), outline=class_color(label), width=line_width)
    _draw_label(picture, (box[0], box[1]), text, class_color(label))


def _draw_label(picture: Image.Image, corner: tuple[float, float], text: str, color: Color) -> None:
    size = max(10, min(picture.size) // 40)
    by_font = groupby(zip(fonts_for(text) or (), text, strict=False), key=lambda pair: pair[0])
    parts = [(_font(path, size), "".join(pair[1] for pair in pairs)) for path, pairs in by_font]
    width, height = sum(font.getlength(part) for font, part in parts), round(1.2 * size)
    x = max(0, min(corner[0], picture.width - width - 2))
    y = max(0, corner[1] - height)
    canvas = ImageDraw.Draw(picture)
    canvas.rectangle([x, y, x + width + 2, y + height], fill=color)
    for font, part in parts:
        canvas.text((x + 1, y + round(0.95 * size)), part, "black", font, anchor="ls")
        x += font.getlength(part)


@lru_cache(maxsize=32)
def _font(path: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, size)
