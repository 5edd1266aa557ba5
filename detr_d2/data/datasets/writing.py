"""Writing records, be they labels or a model's predictions, as a dataset for another tool."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from detr_d2.data import masks
from detr_d2.data.datasets.formats import FORMATS
from detr_d2.data.datasets.locating import fold
from detr_d2.data.datasets.model_labels import Origin, write_mark
from detr_d2.data.datasets.records import Category, Record
from detr_d2.errors import UserError
from detr_d2.progress import tracked

WRITABLE = [name for name, format in FORMATS.items() if format.write]
UNFINISHED = ".partial-"  # begins the names of what a run keeps in its output until it is done


def check_output(folder: Path, format_name: str) -> None:
    """To be called before long work whose result `write_dataset` would refuse."""
    if format_name not in WRITABLE:
        raise UserError(f"{format_name!r} cannot be written. These can: {', '.join(WRITABLE)}.")
    if folder.exists() and (not folder.is_dir() or _holds_files(folder)):
        raise UserError(f"{folder} is in use. Give a new or empty folder as the output.")


def write_dataset(
    folder: Path,
    format_name: str,
    classes: list[Category],
    splits: Mapping[str, Iterable[Record]],
    origin: Origin | None = None,
) -> list[str]:
    """Copies the images into a new folder, with their labels. Returns notes on what was left out.

    A record needs its image's path and upright size. An annotation needs a box, an index into
    `classes` and `iscrowd`; it may have a mask and, if it is a prediction, a score. The split ""
    lies in no folder of its own. Labels that a model made have an `origin`, and
    pre-labels `is_predicted` too.
    """
    check_output(folder, format_name)
    with filling(folder) as scratch:
        return write_files(scratch, format_name, classes, splits, origin)


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """Yields a scratch folder, whose content moves into the empty `folder` once it is complete."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=UNFINISHED, dir=folder) as scratch:
        yield Path(scratch)
        if _holds_files(folder):
            raise UserError(f"Something else is writing to {folder}. Give another output.")
        for path in list(Path(scratch).iterdir()):
            path.rename(folder / path.name)
    for leftover in folder.glob(f"{UNFINISHED}*/"):
        shutil.rmtree(leftover, ignore_errors=True)


def write_files(
    folder: Path,
    format_name: str,
    classes: list[Category],
    splits: Mapping[str, Iterable[Record]],
    origin: Origin | None,
) -> list[str]:
    """As `write_dataset`, into the scratch folder of `filling`."""
    format = FORMATS[format_name]
    assert format.write
    copies, crowds = {}, 0
    for split, records in splits.items():
        images = folder / format.image_folder.format(split=split).lstrip("/")
        copies[split] = copy_images(list(records), images)
    for record in (record for records in copies.values() for record in records):
        if format_name != "coco":  # the others would make ordinary objects of crowds
            crowds += sum(item["iscrowd"] for item in record["annotations"])
            record["annotations"] = [a for a in record["annotations"] if not a["iscrowd"]]
    format.write(folder, classes, copies)
    if origin:
        prelabelled = [r for records in copies.values() for r in records if r.get("is_predicted")]
        if format_name != "coco":
            prelabelled = list(map(_replace_boxes_with_mask_bounds, prelabelled))
        write_mark(folder, origin, classes, prelabelled)
    return [f"{crowds} crowds were left out, as only COCO can mark them"] if crowds else []


def _replace_boxes_with_mask_bounds(record: Record) -> Record:
    """As it is read back from a format that keeps a mask without its box."""
    annotations = [
        item | {"bbox": masks.bounds(item["segmentation"])} if "segmentation" in item else item
        for item in record["annotations"]
    ]
    return record | {"annotations": annotations}


def _holds_files(folder: Path) -> bool:
    return any(not path.name.startswith(".") for path in folder.iterdir())


def copy_images(records: list[Record], folder: Path) -> list[Record]:
    folder.mkdir(parents=True, exist_ok=True)
    copies, taken = [], set[str]()
    numbers = count(2)
    for record in tracked(records, "Copying images", len(records), "image"):
        image = Path(record["file_name"])
        stem = _fitting(image.stem)
        while fold(stem) in taken:  # label files go by the stem
            stem = f"{_fitting(image.stem)}_{next(numbers)}"
        taken.add(fold(stem))
        copy = shutil.copyfile(image, folder / f"{stem}{image.suffix}")
        annotations = record["annotations"]
        if "pan_seg_file_name" in record:
            pairs = zip(annotations, masks.record_rles(record), strict=True)
            annotations = [item | {"segmentation": rle} for item, rle in pairs]
        copies.append(record | {"file_name": str(copy), "annotations": annotations})
    return copies


def _fitting(stem: str) -> str:
    """Valid UTF-8 that is read as written, with room for a number and a suffix in 255 bytes."""
    short = stem.encode(errors="replace")[:220].decode(errors="ignore")
    return short.replace("?", "_").replace("\\", "_").strip() or "_"
