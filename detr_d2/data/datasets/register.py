"""Our datasets in Detectron2's catalogs, as standard dataset dicts and metadata."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode

from detr_d2.data import masks
from detr_d2.data.datasets.entries import CHECKED, JOIN, find_splits, parts_of, unsplit
from detr_d2.data.datasets.loading import Data, Records, load_data
from detr_d2.data.datasets.records import Category, Record, Task
from detr_d2.errors import UserError

DatasetDict = dict[str, Any]
Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_PRIVATE_FIELDS = ("source", "fingerprint", "levels", "own_fields", "is_predicted")


@dataclass
class CheckedSet:
    """A set as our loaders and evaluator use it."""

    records: Records
    classes: list[Category]
    own_ids: list[int | str]
    left_out: dict[str, list[str]] = field(default_factory=dict)
    entry: str = ""  # how to read it again
    negatives: Records | None = None  # no part of the set, but false alarms count in them too

    def __call__(self) -> list[DatasetDict]:
        return [standard_dict(record, self.classes) for record in self.records]


_CHECKED_SETS: dict[str, CheckedSet] = {}


def register_dataset(name: str, path: Paths, task: Task | None = None) -> dict[str, str]:
    """Put a dataset of any supported format into Detectron2's catalogs.

    Args:
        name: the start of each split's name.
        path: what `--data` takes, or a list of those.
        task: boxes, masks or panoptic. By default boxes, with what masks there are.

    Returns:
        The registered names by split, as in `{"train": "mine_train", "val": "mine_val"}`.
    """
    sources = [os.path.abspath(source) for source in as_paths(path)]
    splits = find_splits(sources, task or "any").splits
    tests = [entry for split in ("val", "test") for entry in splits.get(split, [])]
    data = load_data(splits["train"], tests, task or "any")
    sets = checked_sets(data, splits["train"])
    entries = {split: JOIN.join(entries) for split, entries in splits.items()}
    names = {split: f"{name}_{split}" for split, entry in entries.items() if entry in sets}
    if taken := [own for own in names.values() if _is_foreign(own)]:
        raise UserError(f"A dataset called {taken[0]} is registered already. Choose another name.")
    for split, own_name in names.items():
        _put_in_catalogs(own_name, sets[entries[split]])
        _CHECKED_SETS.pop(own_name, None)  # a run checks it against its own classes and images
    return names


def as_paths(paths: Paths) -> tuple[str, ...]:
    several = [paths] if isinstance(paths, str | os.PathLike) else paths
    return tuple(os.fspath(path) for path in several if path)


def checked_sets(data: Data, train: Sequence[str]) -> dict[str, CheckedSet]:
    """By entry, the training set first."""
    sets = {}
    if data.train is not None:
        unreadable = [line for entry in train for line in data.left_out[entry]["unreadable"]]
        entry, ids = JOIN.join(train), [category.id for category in data.classes]
        sets[entry] = CheckedSet(data.train, data.classes, ids, {"unreadable": unreadable}, entry)
    for entry, records in data.tests.items():
        sets[entry] = CheckedSet(
            records, data.classes, data.test_ids[entry], data.left_out[entry], entry, data.negatives
        )
    return sets


def register(name: str, checked: CheckedSet) -> str:
    """Returns the name that it has in the catalogs. The user's own sets stay as they are."""
    if _is_foreign(name):
        names = [category.name for category in checked.classes if category.is_thing]
        is_same = MetadataCatalog.get(name).get("thing_classes") == names
        if is_same and not any(checked.left_out.values()):
            _CHECKED_SETS[name] = checked
            return name
    if name == checked.entry:  # under that name, it would be read in place of its own source
        name += CHECKED
    _CHECKED_SETS[name] = checked
    _put_in_catalogs(name, checked)
    return name


def _put_in_catalogs(name: str, checked: CheckedSet) -> None:
    DatasetCatalog.pop(name, None)
    DatasetCatalog.register(name, checked)
    metadata, values = MetadataCatalog.get(name), _metadata(checked)
    for key in (*values, "json_file"):  # COCOEvaluator notes its converted labels there
        vars(metadata).pop(key, None)
    metadata.set(**values)


def checked_set(name: str, load: Callable[[], CheckedSet] | None = None) -> CheckedSet:
    if name not in _CHECKED_SETS and load:
        return load()
    return _CHECKED_SETS[name]


def entry_of(name: str) -> str:
    """What to read for a name in the config. Files may have changed since we registered them."""
    parts = []
    for part in parts_of(name):
        whole = unsplit(part)
        own = DatasetCatalog.data.get(whole)
        if isinstance(own, CheckedSet):
            side = part.removeprefix(whole)
            parts += [unsplit(p) + side if side else p for p in parts_of(own.entry)]
        else:
            parts.append(part)
    return JOIN.join(parts)


def standard_dict(record: Record, classes: Sequence[Category], rles: bool = True) -> DatasetDict:
    """Without `rles`, the masks of a panoptic PNG stay in it, where our mapper finds them."""
    result = _public_fields(record)
    objects = [_public_fields(a) | {"bbox_mode": BoxMode.XYXY_ABS} for a in record["annotations"]]
    for item in objects:
        if isinstance(shape := item.get("segmentation"), list):
            item["segmentation"] = [polygon.ravel().tolist() for polygon in shape]
    if "pan_seg_file_name" in record:
        result["segments_info"] = [_segment_info(item, classes) for item in objects]
        for item, rle in zip(objects, masks.record_rles(record) if rles else (), strict=False):
            item["segmentation"] = rle
    return result | {"annotations": [a for a in objects if classes[a["category_id"]].is_thing]}


def _public_fields(ours: Mapping[str, Any]) -> dict[str, Any]:
    standard = {key: value for key, value in ours.items() if key not in _PRIVATE_FIELDS}
    return ours.get("own_fields", {}) | standard


def _segment_info(item: dict[str, Any], classes: Sequence[Category]) -> dict[str, Any]:
    return {key: item[key] for key in ("category_id", "iscrowd", "area")} | {
        "id": item["segment_id"],
        "isthing": classes[item["category_id"]].is_thing,
        "bbox": BoxMode.convert(item["bbox"], BoxMode.XYXY_ABS, BoxMode.XYWH_ABS),
    }


def _metadata(checked: CheckedSet) -> dict[str, Any]:
    """As in Detectron2's own panoptic sets, things and stuff share one list of classes."""
    names = [category.name for category in checked.classes]
    indices = {own_id: index for index, own_id in enumerate(checked.own_ids)}
    things = {own_id: i for own_id, i in indices.items() if checked.classes[i].is_thing}
    metadata = {"thing_classes": names, "thing_dataset_id_to_contiguous_id": things}
    if len(things) < len(names):
        stuff = {own_id: index for own_id, index in indices.items() if own_id not in things}
        metadata |= {"stuff_classes": names, "stuff_dataset_id_to_contiguous_id": stuff}
    return metadata | {"evaluator_type": "coco"}


def _is_foreign(name: str) -> bool:
    return name in DatasetCatalog and not isinstance(DatasetCatalog.data[name], CheckedSet)
