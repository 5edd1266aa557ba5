"""The values in PNG masks, and whether each stands for an object or for a class."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

import cv2
import numpy as np
from PIL import Image

from detr_d2.data import masks
from detr_d2.data.datasets.locating import fold
from detr_d2.errors import UserError

Meaning = Literal["objects", "classes"]

WHITE = (255, 0xFFFFFF)  # in grey and in colour
_VOID = 255  # in a palette, VOC's rim around each object
_NAMES: dict[Meaning, str] = {"objects": "instance|segmentationobject", "classes": "class|semantic"}
_SAMPLE, _MOST_CLASSES = 200, 100


def read_values(file: Path) -> np.ndarray:
    """[H, W], with 0 for the background. A colour is one number."""
    try:
        with Image.open(file, formats=["PNG"]) as image:
            masks.check_size(image.height, image.width)
            has_palette, values = image.mode == "P", np.array(image)
    except (Image.DecompressionBombError, SyntaxError) as error:
        raise ValueError(f"it is not a readable PNG ({error})") from error
    if has_palette:
        is_rim = (values == _VOID) & ((values > 0) & (values < _VOID)).any()
        return np.where(is_rim, 0, values)
    if values.dtype == bool:
        return values * WHITE[0]
    if values.ndim == 3:
        is_drawn = values[..., -1] > 0 if values.shape[2] in (2, 4) else np.True_
        values = masks.colors_to_ids(values[..., :3]) if values.shape[2] > 2 else values[..., 0]
        if not is_drawn.all():  # on a clear ground, black is a colour too
            return np.where(is_drawn, np.where(values, values, WHITE[0]), 0)
    is_on_white = values.min() > 0 and values.max() in WHITE
    return np.where(values == values.max(), 0, values) if is_on_white else values


def values_in(mask: np.ndarray) -> list[int]:
    return np.unique(mask[mask > 0]).tolist()


def stated_meaning(file: Path) -> Meaning | None:
    """As in `class_masks/a.png`, `instance_masks/val/a.png` or `a_instances.png`."""
    for name in map(fold, (file.stem.rpartition("_")[2], *file.parts[-2:-4:-1])):
        for meaning, words in _NAMES.items():
            if re.fullmatch(f"({words})s?|(.*[_ -])?({words})[_ -]?masks?.*", name):
                return meaning
    return None


def check_values_are_objects(files: Sequence[Path]) -> None:
    """Refuses values that act as classes do: in several areas of a mask, or in any company.

    Half-hidden or tracked objects do so too, so then the user must say.
    """
    value_sets, are_in_pieces = [], []
    for file in files[:: max(1, len(files) // _SAMPLE)]:
        with suppress(UserError, OSError, ValueError):  # reading its objects reports a damaged file
            mask = read_values(file)
            if 0 < len(values := values_in(mask)) <= _MOST_CLASSES:
                value_sets.append(frozenset(values))
                if not (len(values) == 1 and values[0] in WHITE):
                    are_in_pieces += [_is_in_pieces(mask == value) for value in values]
    if all(len(values) == 1 and values <= {1, *WHITE} for values in value_sets):
        return
    if len(set().union(*value_sets)) == 1 or _count_up(value_sets):
        return
    are_pieces_usual = sum(are_in_pieces) > max(1, len(are_in_pieces) / 4)
    if are_pieces_usual or _come_in_any_company(value_sets):
        raise UserError(
            f"each value in masks such as {files[0]} could be a class or one object. Put them in a "
            "folder called class_masks or instance_masks"
        )


def _count_up(value_sets: list[frozenset[int]]) -> bool:
    """Whether most masks have the values 1 to n, for several n."""
    lengths = [len(values) for values in value_sets if len(values) == max(values)]
    return len(set(lengths)) >= 4 and len(lengths) >= 0.7 * len(value_sets)


def _is_in_pieces(is_drawn: np.ndarray) -> bool:
    """Specks do not count."""
    areas = cv2.connectedComponentsWithStats(is_drawn.view(np.uint8))[2][1:, cv2.CC_STAT_AREA]
    return len(areas[areas > max(3, areas.max() / 10)]) > 1


def _come_in_any_company(value_sets: list[frozenset[int]]) -> bool:
    """The values of objects either follow from their number in the mask, or seldom come again."""
    commonest = {len(values): count for values, count in Counter(value_sets).most_common()[::-1]}
    follow_from_number = sum(commonest.values()) >= 0.9 * len(value_sets)
    come_again = len(set().union(*value_sets)) <= min(_MOST_CLASSES, sum(map(len, value_sets)) / 3)
    return come_again and not follow_from_number
