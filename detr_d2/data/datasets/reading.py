"""From entries, such as a label file's path, to validated records on one list of classes."""

import gc
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from detectron2.data import DatasetCatalog

from detr_d2.data.datasets.archives import through_zip
from detr_d2.data.datasets.classes import (
    ClassChoice,
    extend_classes,
    list_names,
    match_classes,
    own_ids,
    regroup,
)
from detr_d2.data.datasets.discovery import ROOT_MARK
from detr_d2.data.datasets.formats.registered import read_registered
from detr_d2.data.datasets.formats.yolo import source_of_images
from detr_d2.data.datasets.image_finder import ImageFinder
from detr_d2.data.datasets.locating import absolute
from detr_d2.data.datasets.model_labels import Origin
from detr_d2.data.datasets.overlaps import choose_sources
from detr_d2.data.datasets.provenance import ProvenanceTracker
from detr_d2.data.datasets.records import Category, Findings, Record, Split, Task
from detr_d2.data.datasets.sources import Source, files_listed, list_base
from detr_d2.data.datasets.survey import READABLE, read_source, survey
from detr_d2.data.datasets.validation import validate
from detr_d2.data.images import SUFFIXES
from detr_d2.errors import UserError, bullet_list

__all__ = ["Reading", "match_classes", "read_entries"]


@dataclass
class Reading:
    """The dicts have a value for each entry."""

    classes: list[Category]
    records: dict[str, list[Record]]
    own_ids: dict[str, list[int | str]]  # the entry's own id of each class
    unreadable: dict[str, list[str]]  # why each image that is missing or damaged was left out
    notes: list[str]
    origins: list[Origin]  # of the labels that models have made


def read_entries(
    train: Sequence[str],
    others: Sequence[str],
    task: Task,
    classes: list[Category] | None = None,
    keep: Sequence[str] = (),
    rename: Sequence[str] = (),
) -> Reading:
    """The classes are those of `train` or, without it, of `others`.

    Given `classes`, those of a trained model, the data is aligned to them.
    """
    findings = Findings()
    choice = ClassChoice(keep, rename, classes or [])
    reader, provenance = _EntryReader(task, findings), ProvenanceTracker(findings)
    splits: dict[str, Split] = {}
    ids_in_file = {}
    gc.disable()  # it would rescan millions of new objects again and again
    try:
        entries = list(dict.fromkeys([*train, *others]))
        for entry in entries:
            problems = len(findings.problems)
            with findings.blaming(entry):
                split, source = reader.read(entry)
                raw_labels = provenance.capture_labels(split, source)
                ids_in_file[entry] = {category.id for category in split.categories}
                choice.apply(split, findings)
                validate(split, task, findings)
                if problems == len(findings.problems):
                    provenance.flag_prelabels(raw_labels)
                if split.records:
                    splits[entry] = split
                elif problems == len(findings.problems):
                    raise UserError("it has no labelled images")
        if len(splits) < len(entries):
            findings.raise_problems()  # aligning to classes that were never read would add noise
        if classes is None:
            choice.check_names()
            classes = []
            for entry in train or others:
                extend_classes(classes, splits[entry].categories)
        ids = {entry: own_ids(s, classes, ids_in_file[entry]) for entry, s in splits.items()}
        for split in splits.values():
            _align(split, classes, findings)
    finally:
        gc.enable()
    findings.raise_problems()
    if spare := reader.count_unlabelled():
        findings.notes["images beside the labelled ones are in none of the labels read"] += spare
    return Reading(
        classes,
        {entry: split.records for entry, split in splits.items()},
        ids,
        {entry: split.unreadable for entry, split in splits.items()},
        [f"{count} {note}" for note, count in findings.notes.items()],
        provenance.origins,
    )


def _align(split: Split, classes: list[Category], findings: Findings) -> None:
    index_of = match_classes(split.categories, classes)
    if None in index_of:
        known = list_names(category.name for category in classes)
        for record in split.records:
            for item in record["annotations"]:
                if index_of[item["category_id"]] is None:
                    name = split.categories[item["category_id"]].name
                    findings.add(record["source"], f"{name!r} is not a trained class ({known})")
    regroup(split, classes, index_of)


class _EntryReader:
    """Surveys each folder once, however many entries name it."""

    def __init__(self, task: Task, findings: Findings) -> None:
        self._task, self._findings = task, findings
        self._survey = cache(survey)
        self._finder = ImageFinder()
        self._images: set[str] = set()

    def read(self, entry: str) -> tuple[Split, Source | None]:
        source = None
        if entry in DatasetCatalog:
            split = read_registered(entry, self._task, self._findings)
        else:
            source = self._find_source(entry)
            split = read_source(source, self._finder, self._findings)
            self._images.update(record["file_name"] for record in split.records)
        _make_ids_unique(split.records)
        return split, source

    def count_unlabelled(self) -> int:
        return sum(
            name.lower().endswith(SUFFIXES)
            and not name.startswith(".")
            and os.path.join(folder, name) not in self._images
            for folder in set(map(os.path.dirname, self._images))
            for name in os.listdir(folder)
        )

    def _find_source(self, entry: str) -> Source:
        name, part = entry, ""
        if "::" in entry and not os.path.exists(entry):
            name, _, part = entry.rpartition("::")
        path = through_zip(Path(name))
        if not path.exists():
            raise UserError("it is neither a path nor a registered dataset")
        root = None
        if ROOT_MARK in name and path.is_file():
            root = absolute(through_zip(Path(name.rpartition(ROOT_MARK)[0] or "/")))
        if path.suffix.lower() == ".txt":
            return self._source_of_list(absolute(path))

        sources, tree = self._survey(path, root)
        if part:
            if named := [s for s in sources if (s.path, s.part) == (absolute(path), part)]:
                return named[0]
            raise UserError(f"its splits are {', '.join(s.part for s in sources) or 'gone'}")
        if all(source.format.name == "darknet" for source in sources) and (
            described := source_of_images(path)
        ):
            return described
        sources = choose_sources(sources, tree, self._task, (), self._finder)
        if not sources:
            raise UserError(f"it has no labels that can be read. These can: {READABLE}")
        if len(sources) == 1:
            return sources[0]
        if all(s.path == tree.folder and s.format is sources[0].format for s in sources):
            return replace(sources[0], files=[file for s in sources for file in s.files])
        raise UserError(f"it has several sets of labels. Give one of:{bullet_list(sources)}")

    def _source_of_list(self, listing: Path) -> Source:
        """A list of images, as VOC's `ImageSets` has them."""
        base = list_base(listing)
        _, tree = self._survey(base, None)
        for format, files in tree.per_image.items():
            found, absent = files_listed(listing, files, base)
            if found:
                return Source(format, base, "", None, found, tree.root, absent)
        if described := source_of_images(listing):
            return described
        raise UserError(f"it names no image that has a label file in {base}")


def _make_ids_unique(records: list[Record]) -> None:
    """Formats without ids use the image's stem, which two folders may both have."""
    taken = {record["image_id"] for record in records}
    repeats: Counter[int | str] = Counter()
    for record in records if len(taken) < len(records) else []:
        own = record["image_id"]
        repeats[own] += 1
        if repeats[own] > 1:
            while (numbered := f"{own} ({repeats[own]})") in taken:
                repeats[own] += 1
            record["image_id"] = numbered
