"""From entries to the images that a run trains on and those that it may be scored on."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import chain, compress
from typing import Any

import numpy as np
from detectron2.data import DatasetFromList

from detr_d2.data.datasets.entries import FIT, HOLDOUT, parts_of, unsplit
from detr_d2.data.datasets.model_labels import Origin
from detr_d2.data.datasets.reading import Reading, read_entries
from detr_d2.data.datasets.records import Category, Record, Task
from detr_d2.data.datasets.splits import fingerprints_of, hold_out, normalized_boxes
from detr_d2.data.fingerprints import NO_IMAGES, are_copies, union, with_layout
from detr_d2.data.same_pictures import find_same_pictures
from detr_d2.errors import UserError, bullet_list

HoldoutRule = Callable[[Sequence[Record], np.ndarray], np.ndarray]  # as `splits.hold_out`


class Records:
    """Records in one buffer. Python objects would be copied into every worker that reads them."""

    def __init__(self, records: list[Record]) -> None:
        objects = [[a for a in record["annotations"] if not a["iscrowd"]] for record in records]
        self.image_sizes = np.array([(r["width"], r["height"]) for r in records])  # [images, 2]
        self.counts = np.array([len(group) for group in objects], dtype=int)  # [images]
        self.labels = np.array([a["category_id"] for group in objects for a in group], dtype=int)
        boxes = np.array([a["bbox"] for group in objects for a in group]).reshape(-1, 4)
        self.box_sizes = boxes[:, 2:] - boxes[:, :2]  # [objects, 2], width and height
        self.fingerprints = fingerprints_of([r for r in records if "fingerprint" in r])
        self.levels = [levels for record in records if (levels := record.get("levels"))]
        self._packed = DatasetFromList(records, copy=False, serialize=bool(records))

    def __len__(self) -> int:
        return len(self._packed)

    def __getitem__(self, index: int) -> Record:
        return self._packed[int(index)]

    def __iter__(self) -> Iterator[Record]:
        return (self[index] for index in range(len(self)))

    def label_digests(self) -> dict[int, int]:
        """From a hash of each image's file to a hash of its boxes, classes and masks."""
        digests: dict[int, int] = {}
        for image, record in zip(self.fingerprints["digest"].tolist(), self, strict=True):
            digests[image] = (digests.get(image, 0) + _label_digest(record)) % 2**63
        return digests


@dataclass
class Data:
    """The dicts have a value for each test set that has images left."""

    classes: list[Category]
    train: Records | None = None
    tests: dict[str, Records] = field(default_factory=dict)
    test_ids: dict[str, list[int | str]] = field(default_factory=dict)  # own id of each class
    notes: list[str] = field(default_factory=list)
    # By entry, why images were left out, with a line for each: "seen", "unreadable", "prelabels".
    left_out: dict[str, dict[str, list[str]]] = field(default_factory=dict)
    seen: np.ndarray = field(default_factory=NO_IMAGES.copy)  # never to be scored after training
    held_out: list[int] = field(default_factory=list)  # digests of the automatic split's side
    negatives: Records | None = None  # photos without objects that are not trained on
    origins: list[Origin] = field(default_factory=list)  # of labels that models have made
    unscored: list[Record] = field(default_factory=list)  # the "seen" images of the test sets


def load_data(
    train: Sequence[str],
    tests: Sequence[str],
    task: Task,
    classes: list[Category] | None = None,
    keep: Sequence[str] = (),
    rename: Sequence[str] = (),
    *,
    seen: np.ndarray = NO_IMAGES,
    score_seen: bool = False,
    holdout_rule: HoldoutRule = hold_out,
    reserved: Sequence[str] = (),
    keep_prelabels: bool = False,
) -> Data:
    """The training entries are joined into one set. The classes are theirs, or else the tests'.

    Given `classes`, those of a trained model, the data is aligned to them. Unless `score_seen`,
    test sets lose what is in training and what is among the fingerprints in `seen`.

    Unless `keep_prelabels`, test sets lose their pre-labels, and training loses the pre-labels
    that would keep an image of a test set, or of the `reserved` entries, from being scored.
    """
    train_parts = [part for entry in train for part in parts_of(entry)]
    test_parts = [part for entry in tests for part in parts_of(entry)]
    wholes = [list(dict.fromkeys(map(unsplit, parts))) for parts in (train_parts, test_parts)]
    reading = read_entries(wholes[0], wholes[1], task, classes, keep, rename)
    data = Data(reading.classes, notes=reading.notes, origins=reading.origins)
    _add_layouts(reading)
    data.notes += _drop_labelled_prelabels(reading)
    if not keep_prelabels:
        data.notes += _drop_scored_prelabels(reading, wholes[0], wholes[1], reserved)
    replaced: dict[str, str] = {}

    @cache
    def join(*entries: str) -> list[Record]:
        return _joined([reading.records[entry] for entry in entries], replaced)

    to_split = [unsplit(part) for part in train_parts + test_parts if part != unsplit(part)]
    if pool := join(*dict.fromkeys(to_split)):
        data.held_out = fingerprints_of(pool)["digest"][holdout_rule(pool, seen)].tolist()
    held_digests = np.array(data.held_out, np.uint64)
    in_pool = {id(record) for record in pool}
    for whole in dict.fromkeys(to_split):
        pooled = [record for record in reading.records[whole] if id(record) in in_pool]
        is_held = np.isin(fingerprints_of(pooled)["digest"], held_digests)
        reading.records[whole + FIT] = list(compress(pooled, ~is_held))
        reading.records[whole + HOLDOUT] = list(compress(pooled, is_held))

    def select(parts: list[str]) -> list[Record]:
        return _with_unique_ids(join(*dict.fromkeys(parts)))

    training = select(train_parts)
    data.seen = union(fingerprints_of(training), seen)
    for entry in train:
        data.left_out[entry] = {"unreadable": _unreadable(reading, entry)}
    for entry in tests:
        records = select(parts_of(entry))
        prelabels = []
        if not keep_prelabels:
            prelabels = [record["file_name"] for record in records if record.get("is_predicted")]
            records = [record for record in records if not record.get("is_predicted")]
        is_seen = are_copies(fingerprints_of(records), NO_IMAGES if score_seen else data.seen)
        data.unscored += compress(records, is_seen)
        data.left_out[entry] = {
            "seen": [record["file_name"] for record in compress(records, is_seen)],
            "unreadable": _unreadable(reading, entry),
        }
        if prelabels:
            data.left_out[entry]["prelabels"] = prelabels
        if not is_seen.all():
            data.tests[entry] = Records(list(compress(records, ~is_seen)))
            owners = {unsplit(part) for part in parts_of(entry)}
            shared_ids = [category.id for category in data.classes]
            data.test_ids[entry] = reading.own_ids[owners.pop()] if len(owners) == 1 else shared_ids
    if replaced:
        lines = [f"{earlier}, replaced by {later}" for earlier, later in replaced.items()]
        data.notes.append(
            f"{len(lines)} photos were labelled twice, and take the later labels:"
            + bullet_list(lines)
        )
    if train:
        data.train = Records(training)
        if not len(data.train.labels):
            raise UserError(
                f"There is no object to train on in {', '.join(train)}.{bullet_list(data.notes)}"
            )
    return data


def _add_layouts(reading: Reading) -> None:
    for record in chain(*reading.records.values()):
        record["fingerprint"] = with_layout(record["fingerprint"], normalized_boxes(record))


def _drop_labelled_prelabels(reading: Reading) -> list[str]:
    """A person's labels win over a pre-label of the same picture, in any entry. Returns notes."""
    records = list(chain(*reading.records.values()))
    prelabels = [record for record in records if record.get("is_predicted")]
    labelled = [record for record in records if not record.get("is_predicted")]
    dropped = [prelabels[index] for index in sorted(find_same_pictures(prelabels, labelled))]
    return _drop_prelabels(reading, dropped, "a person has labelled the same photos")


def _drop_scored_prelabels(
    reading: Reading, train: Sequence[str], tests: Sequence[str], reserved: Sequence[str]
) -> list[str]:
    """Training on these would cost the score an image that a person labelled. Returns notes."""
    prelabels = [r for entry in train for r in reading.records[entry] if r.get("is_predicted")]
    if not prelabels:
        return []
    scored = [record for entry in tests if entry not in train for record in reading.records[entry]]
    if reserved:
        entries = [unsplit(part) for entry in reserved for part in parts_of(entry)]
        _add_layouts(reserved_reading := read_entries([], entries, "boxes"))
        scored += chain(*reserved_reading.records.values())
    labelled = fingerprints_of([record for record in scored if not record.get("is_predicted")])
    dropped = list(compress(prelabels, are_copies(fingerprints_of(prelabels), labelled)))
    return _drop_prelabels(reading, dropped, "they are near-copies of validation or test images")


def _drop_prelabels(reading: Reading, dropped: list[Record], reason: str) -> list[str]:
    if not dropped:
        return []
    dropped_ids = set(map(id, dropped))
    for entry, records in reading.records.items():
        reading.records[entry] = [record for record in records if id(record) not in dropped_ids]
    paths = [record["file_name"] for record in dropped]
    return [f"{len(paths)} pre-labels are not used, as {reason}:{bullet_list(paths)}"]


def _joined(sets: list[list[Record]], replaced: dict[str, str]) -> list[Record]:
    """A picture that several sets hold is taken from the last. `replaced` gets both paths."""
    joined: list[Record] = []
    for records in sets:
        matches = find_same_pictures(joined, records)
        for earlier, later in sorted(matches.items()):
            replaced[joined[earlier]["file_name"]] = records[later]["file_name"]
        joined = [record for index, record in enumerate(joined) if index not in matches] + records
    return joined


def _with_unique_ids(records: list[Record]) -> list[Record]:
    ids = [record["image_id"] for record in records]
    if len(set(ids)) == len(ids) and len(set(map(type, ids))) < 2:
        return records
    return [record | {"image_id": number} for number, record in enumerate(records, 1)]


def _unreadable(reading: Reading, entry: str) -> list[str]:
    """An unreadable image has no content to hold it out by, so it counts as a training image."""
    parts = [part for part in parts_of(entry) if not part.endswith(HOLDOUT)]
    return [line for part in parts for line in reading.unreadable[unsplit(part)]]


def _label_digest(record: Record) -> int:
    digest = hashlib.sha256()
    for item in record["annotations"]:
        numbers = [*item["bbox"], item["category_id"], item["iscrowd"], item.get("segment_id", 0)]
        shape: Any = item.get("segmentation", [])
        for values in [numbers] if isinstance(shape, dict) else [numbers, *shape]:
            digest.update(np.asarray(values, np.float32).tobytes())
        if isinstance(shape, dict):
            digest.update(shape["counts"].encode())
    if "pan_seg_file_name" in record and any("segment_id" in a for a in record["annotations"]):
        with open(record["pan_seg_file_name"], "rb") as file:
            digest.update(file.read())
    return int.from_bytes(digest.digest()[:8])
