"""Masks as PNGs: a file an image, with a value or colour for each object or for each class."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage

from detr_d2.data import masks
from detr_d2.data.datasets import shapes
from detr_d2.data.datasets.classes import UNNAMED, ClassNames
from detr_d2.data.datasets.formats.mask_values import (
    WHITE,
    check_values_are_objects,
    read_values,
    stated_meaning,
    values_in,
)
from detr_d2.data.datasets.locating import dataset_root, fold
from detr_d2.data.datasets.records import Annotation, Findings, Split, new_record
from detr_d2.data.datasets.sources import Format, Source, Tree, one_source_a_split
from detr_d2.data.datasets.split_names import SplitFinder
from detr_d2.errors import UserError

_FOLDER = re.compile(r"(.*[_ -]|ped|instance)?masks?(_.*)?|segmentationobject|instances?")
_ENDING = re.compile(r"[_.-](masks?|instances?)$", re.IGNORECASE)
_FLAT = "Save masks with one flat value for each object or class"
_IGNORED, _MOST_BESIDE_IGNORED = 255, 64  # among classes with small numbers, 255 is none


def _photo_stem(mask: str | Path) -> str:
    return _ENDING.sub("", Path(mask).stem)


def _group(format: Format, files: list[Path], tree: Tree) -> list[Source]:
    """Masks are known by their names, and by a photo of the same name."""
    folders = {folder: Path(folder) for folder in set(map(os.path.dirname, tree.images))}
    of_masks = {
        name
        for name, folder in folders.items()
        if any(_FOLDER.fullmatch(fold(part)) for part in folder.relative_to(tree.folder).parts[-2:])
    }
    like_masks = [
        path
        for path in tree.images
        if os.path.dirname(path) in of_masks or _ENDING.search(os.path.splitext(path)[0])
    ]
    if not like_masks:
        return []
    named = {path for path in like_masks if path.lower().endswith(".png")}
    photos = {fold(Path(path).stem) for path in tree.images if path not in named}
    paired = {os.path.dirname(path) for path in named if fold(_photo_stem(path)) in photos}
    files = sorted(Path(path) for path in named if os.path.dirname(path) in paired)
    if not files and not tree.labelled:
        tree.leave_out(
            list(map(Path, like_masks)), "a mask must be a PNG that is named like its photo"
        )
    labelled = {dataset_root(file) for file in tree.labelled}
    beside_labels = {file for file in files if not labelled.isdisjoint(file.parents)}
    tree.leave_out(sorted(beside_labels), "its dataset has labels with classes")
    stated = {file: stated_meaning(file) for file in files if file not in beside_labels}
    outlined = {_photo_stem(file) for file in stated if stated[file] == "objects"}
    coarser = [f for f in stated if stated[f] == "classes" and _photo_stem(f) in outlined]
    tree.leave_out(coarser, "its photo has an instance mask")
    # The masks of all splits decide together, and only once they are read.
    check = cache(partial(check_values_are_objects, [file for file in stated if not stated[file]]))
    format = format._replace(read=partial(_read, check))
    return one_source_a_split(format, sorted(stated.keys() - set(coarser)), tree)


def _read(check_unstated: Callable[[], None], source: Source, findings: Findings) -> Split:
    meanings = {file: stated_meaning(file) for file in source.files}
    if None in meanings.values():
        check_unstated()
    is_binary = all(_has_one_value(file) for file in meanings if meanings[file] != "classes")
    classes, records = ClassNames(), []
    beside_photos = cache(partial(_beside_photos, source.root, SplitFinder()))
    for file, meaning in meanings.items():
        with findings.blaming(file):
            mask = read_values(file)
            if meaning == "classes":
                findings.notes["masks have a value a class: each connected area is an object"] += 1
                objects = _objects_of_classes(file, mask, classes)
            else:
                objects = _objects(_object_ids(mask, is_binary, findings), classes.index(UNNAMED))
            stem = _photo_stem(file)
            record = new_record(stem, file, objects, (mask.shape[1], mask.shape[0]))
            named_like = beside_photos(file.parent) / f"{stem}.png"
            records.append(record | {"label_file": str(named_like), "image_id": stem})
    return classes.split(records, numbers_are_ids=True)


def _beside_photos(root: Path, splits: SplitFinder, folder: Path) -> Path:
    """A name for the folder with which the search for photos does not begin among masks."""
    if folder == root:
        return root
    name = folder.name
    if _FOLDER.fullmatch(fold(name)):
        name = f"labels {splits.split_of(folder, folder.parent) or ''}".strip()
    return _beside_photos(root, splits, folder.parent) / name


def _has_one_value(file: Path) -> bool:
    with suppress(UserError, OSError, ValueError):  # reading its objects reports a damaged file
        mask = read_values(file)
        return bool(np.isin(mask, (0, mask.max())).all())
    return False


def _object_ids(mask: np.ndarray, is_binary: bool, findings: Findings) -> np.ndarray:
    """[H, W], with 0 for the background and the objects numbered from 1."""
    values = values_in(mask)
    if is_binary or (len(values) == 1 and values[0] in WHITE):
        findings.notes["masks have one value: each connected area became an object"] += 1
        return _connected_areas(mask)
    return np.searchsorted(values, mask, side="right")


def _objects_of_classes(file: Path, mask: np.ndarray, classes: ClassNames) -> list[Annotation]:
    values = values_in(mask)
    if len(values) > 255:
        raise ValueError(f"its {len(values)} values are too many for classes. {_FLAT}")
    with Image.open(file, formats=["PNG"]) as image:
        is_color = image.mode.startswith("RGB")
    if len(values) > 1 and values[-1] == _IGNORED and values[-2] <= _MOST_BESIDE_IGNORED:
        values.pop()
    objects = []
    for value in values:
        name = f"#{value.to_bytes(3, 'little').hex()}" if is_color else str(value)
        objects += _objects(_connected_areas(mask == value), classes.index(name))
    return objects


def _connected_areas(mask: np.ndarray) -> np.ndarray:
    return ndimage.label(mask, np.ones((3, 3)))[0]


def _objects(ids: np.ndarray, label: int) -> list[Annotation]:
    windows = ndimage.find_objects(ids)
    areas = np.bincount(ids.ravel())[1:]
    extents = [(rows.stop - rows.start) * (cols.stop - cols.start) for rows, cols in windows]
    scattered = (areas < 0.1 * np.array(extents)) | (areas < 3)
    if len(windows) > 8 and scattered.mean() > 0.5:
        raise ValueError(f"its values are scattered, as in a photo or a smoothed mask. {_FLAT}")
    return [
        shapes.outlined(
            label, masks.encode_patch(ids[rows, cols] == number, cols.start, rows.start, *ids.shape)
        )
        for number, (rows, cols) in enumerate(windows, 1)
    ]


FORMAT = Format(
    "masks", "PNG masks", (), lambda path, content: False, _group, partial(_read, lambda: None)
)
