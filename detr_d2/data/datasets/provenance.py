"""Which images still have the pre-labels that a model gave them, in whatever file or format."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from detr_d2.data.datasets.image_finder import ImageFinder
from detr_d2.data.datasets.locating import UPLOAD_PREFIX, as_uploaded, fold
from detr_d2.data.datasets.model_labels import (
    REVIEW_FILE,
    Mark,
    Origin,
    Prelabel,
    describe_prelabel,
    find_mark,
)
from detr_d2.data.datasets.parsing import read_lines
from detr_d2.data.datasets.records import Findings, Record, Split, clean_name
from detr_d2.data.datasets.sources import Source
from detr_d2.data.datasets.splits import fingerprints_of
from detr_d2.data.datasets.survey import read_source, survey
from detr_d2.data.datasets.validation import validate
from detr_d2.data.images import walk
from detr_d2.errors import UserError, bullet_list

_TOLERANCE = 0.98  # pixels: tools round coordinates
_ROBOFLOW_SUFFIX = re.compile(r"_[a-z]+\.rf\.[0-9a-f]+$")


class RawLabels(NamedTuple):
    """An image's labels before the choice of classes and validation change them."""

    record: Record
    names: list[str]
    boxes: list[list[float]]
    is_relative: bool
    class_names: set[str]  # of its whole split


class PrelabelIndex:
    """The pre-labels of one marked directory, by the content and the name of their images."""

    def __init__(self, mark: Mark) -> None:
        self.mark = mark
        prelabels = _recover_prelabels(mark) if mark.prelabels is None else mark.prelabels
        self._by_key: dict[int | str, list[Prelabel]] = defaultdict(list)
        for prelabel in prelabels:
            self._by_key[prelabel.digest].append(prelabel)
            self._by_key[_normalize_stem(prelabel.file_name)].append(prelabel)
        self._class_names = {name for prelabel in prelabels for name in prelabel.names or ()}
        self._class_names.update(mark.class_names)
        self.reviewed_names = _read_reviewed_names(mark, prelabels)

    def find_unchanged(self, labels: RawLabels) -> Prelabel | None:
        """The pre-label that these labels of a validated record still equal."""
        digest = int(fingerprints_of([labels.record])["digest"][0])
        stem = _normalize_stem(labels.record["file_name"])
        candidates = self._by_key.get(digest) or self._by_key.get(stem, [])
        return next((one for one in candidates if self._is_unchanged(one, labels)), None)

    def _is_unchanged(self, prelabel: Prelabel, labels: RawLabels) -> bool:
        if prelabel.names is None:
            return True
        if len(prelabel.names) != len(labels.names):
            return False
        size = np.array(prelabel.size * 2)
        record_size = [labels.record["width"], labels.record["height"]] * 2
        scale = size if labels.is_relative else size / record_size
        # A polygon without a box is compared by its class alone: NaN exceeds no tolerance.
        boxes = np.array([box or [np.nan] * 4 for box in labels.boxes]).reshape(-1, 4) * scale
        expected = np.reshape(prelabel.boxes, (-1, 1, 4)).clip(0, size)
        offsets = np.abs(expected - boxes.clip(0, size))  # [N, N, 4]
        is_moved = (offsets > _TOLERANCE * np.maximum(1, size / record_size)).any(2)
        is_moved &= ~_is_truncation(expected, boxes)
        # Renaming a class in the whole dataset corrects no label.
        is_gone = np.array([name not in labels.class_names for name in prelabel.names], bool)
        is_new = np.array([name not in self._class_names for name in labels.names], bool)
        has_same_name = np.array(prelabel.names, str)[:, None] == np.array(labels.names, str)
        matches = ~is_moved & (has_same_name | (is_gone[:, None] & is_new))
        return bool(matches.any(0).all() and matches.any(1).all())


def _is_truncation(expected: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Whether corners [M, 4] are `expected` [N, 1, 4] cast to int, as xyxy or as xywh: [N, M]."""
    corner_losses = expected - boxes  # [N, M, 4]
    xywh_losses = corner_losses.copy()
    xywh_losses[..., 2:] -= corner_losses[..., :2]
    # The mark has two decimals.
    is_fractional = np.abs(np.stack([corner_losses, xywh_losses]) - 0.5) < 0.52
    return is_fractional.all(3).any(0) & (np.abs(boxes - boxes.round()) < 0.01).all(1)


class ProvenanceTracker:
    """Sets `is_predicted` on unchanged pre-labels, and collects what models have made."""

    def __init__(self, findings: Findings) -> None:
        self.origins: list[Origin] = []
        self._findings = findings
        self._indexes: dict[Path, PrelabelIndex] = {}
        self._find_mark = cache(find_mark)

    def capture_labels(
        self, split: Split, source: Source | None
    ) -> list[tuple[RawLabels, list[PrelabelIndex]]]:
        """To be called on a split as it was read. Its labels or its images may lie under a mark."""
        source_mark = self._find_mark(source.files[0].parent) if source else None
        if source and source_mark and not source_mark.origin.awaits_correction:
            self._note_model_masks(source_mark, source, len(split.records))

        @cache
        def find_indexes(directory: str) -> list[PrelabelIndex]:
            marks = filter(None, (source_mark, self._find_mark(Path(directory))))
            return list(dict.fromkeys(map(self._get_index, marks)))

        names = [clean_name(category.name) for category in split.categories]
        class_names, captured = set(names), []
        for record in split.records:
            if indexes := find_indexes(os.path.dirname(record["file_name"])):
                object_names = [names[item["category_id"]] for item in record["annotations"]]
                boxes = [item["bbox"] for item in record["annotations"]]
                is_relative = record.get("relative", False)
                labels = RawLabels(record, object_names, boxes, is_relative, class_names)
                captured.append((labels, indexes))
        return captured

    def flag_prelabels(self, captured: Sequence[tuple[RawLabels, list[PrelabelIndex]]]) -> None:
        """To be called with the result of `capture_labels`, once the split is validated."""
        for labels, indexes in captured:
            if "fingerprint" not in labels.record:  # its image is unreadable
                continue
            for index in indexes:
                if prelabel := index.find_unchanged(labels):
                    self._flag_record(labels.record, prelabel, index)
                    break

    def _flag_record(self, record: Record, prelabel: Prelabel, index: PrelabelIndex) -> None:
        directory, origin = index.mark.folder, index.mark.origin
        if prelabel.file_name in index.reviewed_names:
            note = f"unchanged pre-labels count as reviewed, by {directory / REVIEW_FILE}"
        else:
            record["is_predicted"] = True
            self._add_origin(origin)
            note = (
                f"images in {directory} are model-labelled ({origin.description}), and are "
                "unchanged, so they are never scored. If you have reviewed them all, create the "
                f"empty file {directory / REVIEW_FILE}"
            )
        self._findings.notes[note] += 1

    def _note_model_masks(self, mark: Mark, source: Source, image_count: int) -> None:
        if not mark.files.isdisjoint(source.files):
            self._add_origin(mark.origin)
            state = "are unchanged" if mark.is_unchanged else "have been edited"
            note = f"images in {mark.folder} are model-labelled ({mark.origin.description})"
            self._findings.notes[f"{note}, and {state}"] += image_count

    def _add_origin(self, origin: Origin) -> None:
        if origin not in self.origins:
            self.origins.append(origin)

    def _get_index(self, mark: Mark) -> PrelabelIndex:
        if mark.folder not in self._indexes:
            self._indexes[mark.folder] = PrelabelIndex(mark)
        return self._indexes[mark.folder]


def _normalize_stem(path: str) -> str:
    """Without what Label Studio and Roboflow add to the name of an uploaded image."""
    return as_uploaded(_ROBOFLOW_SUFFIX.sub("", UPLOAD_PREFIX.sub("", fold(Path(path).stem))))


def _read_reviewed_names(mark: Mark, prelabels: Sequence[Prelabel]) -> set[str]:
    """The `file_name` of each pre-label that the review file lists. An empty file means all."""
    path = mark.folder / REVIEW_FILE
    if not path.is_file():
        return set()
    lines = [line.strip() for line in read_lines(path) if line.strip()]
    if not lines:
        return {prelabel.file_name for prelabel in prelabels}
    listed_stems = set(map(_normalize_stem, lines))
    known_stems = set(map(_normalize_stem, walk(mark.folder)))
    if unknown := [line for line in lines if _normalize_stem(line) not in known_stems]:
        raise UserError(
            f"{path} names images that are not in {mark.folder}. Write one file name a line, or "
            f"leave it empty if all are reviewed:{bullet_list(unknown)}"
        )
    return {one.file_name for one in prelabels if _normalize_stem(one.file_name) in listed_stems}


def _recover_prelabels(mark: Mark) -> list[Prelabel]:
    """For a mark that has only a hash of each label file: they are in the files that still match.

    An edited file of many images does not tell which were edited, so all remain pre-labels.
    """
    if "pre-labels by" not in mark.origin.description:
        return []
    edited_stems = {file.stem for file in mark.edited_files}
    prelabels = []
    for source in survey(mark.folder)[0]:
        if mark.files.isdisjoint(source.files):
            continue
        findings = Findings()  # if the source is used, reading it reports these
        split = read_source(source, ImageFinder(), findings)
        validate(split, "boxes", findings)
        has_file_per_image = source.format.name in ("labelme", "yolo")
        for record in split.records:
            prelabel = describe_prelabel(record, split.categories)
            if not has_file_per_image and source.path in mark.edited_files:
                prelabels.append(prelabel._replace(names=None))
            elif not has_file_per_image or Path(prelabel.file_name).stem not in edited_stems:
                prelabels.append(prelabel)
    return prelabels
