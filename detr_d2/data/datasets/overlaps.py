"""Which sources to read, where several label the same photos."""

import hashlib
import os
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import cv2
import numpy as np

from detr_d2.data.datasets.classes import UNNAMED
from detr_d2.data.datasets.formats import FORMATS
from detr_d2.data.datasets.image_finder import ImageFinder
from detr_d2.data.datasets.locating import fold
from detr_d2.data.datasets.model_labels import find_mark
from detr_d2.data.datasets.records import Findings, Split, Task, printable
from detr_d2.data.datasets.sources import Source, Tree
from detr_d2.data.datasets.survey import read_source
from detr_d2.data.images import read_image
from detr_d2.errors import UserError, bullet_list

_ENCODING_NOISE = 10  # grey levels in a thumbnail
_PREFERRED = ["yolo", "coco", *FORMATS]  # these two are made for training, from the others
_NO_OBJECTS = hash(frozenset())


@dataclass(eq=False)
class _Summary:
    source: Source
    labels: dict[str, int]  # by image, a hash of its objects
    objects: int
    has_masks: bool
    has_names: bool
    is_sound: bool
    is_prelabelled: bool


class _Photos:
    """Finds a photo among those added. Exports bring copies, renamed or encoded again."""

    def __init__(self) -> None:
        self._digest = cache(lambda path: hashlib.blake2b(Path(path).read_bytes()).digest())
        self._by_digest: dict[bytes, str] = {}
        self._by_stem: dict[str, str] = {}

    def add(self, summary: _Summary) -> None:
        for path in filter(os.path.isfile, summary.labels):
            self._by_digest[self._digest(path)] = path
            self._by_stem[Path(path).stem] = path

    def twin(self, path: str) -> str | None:
        with suppress(UserError, OSError):  # validation reports a damaged image
            if same_bytes := self._by_digest.get(self._digest(path)):
                return same_bytes
            if namesake := self._by_stem.get(Path(path).stem):
                difference = cv2.absdiff(_thumbnail(path), _thumbnail(namesake))
                return namesake if difference.max() <= _ENCODING_NOISE else None
        return None


def _thumbnail(path: str) -> np.ndarray:
    grey = cv2.cvtColor(read_image(path, shrink_to=256), cv2.COLOR_RGB2GRAY)
    return cv2.resize(grey, (32, 32), interpolation=cv2.INTER_AREA)


def choose_sources(
    sources: list[Source], tree: Tree, task: Task, skip: tuple[str, ...], finder: ImageFinder
) -> list[Source]:
    """In the order of their paths. Those left out are named in the tree's notes."""
    sources = _suited(_without_superseded(sources, tree), tree, task)
    if _may_overlap(sources):
        summaries = [_summarise(source, finder) for source in sources]
        several_formats = len({source.format.name for source in sources}) > 1
        taken: list[_Summary] = []
        by_image: dict[str, _Summary] = {}
        photos = _Photos()
        for summary in _best_first(summaries, task):
            reason = _repeats_a_file(summary, by_image, skip)
            if not reason and several_formats:
                reason = _repeats_a_format(summary, taken, photos, by_image)
            if reason:
                source = summary.source
                label = f"{source} ({source.format.title})"
                tree.notes.append(printable(f"{label}: not used, as {reason}"))
                continue
            taken.append(summary)
            by_image |= dict.fromkeys(summary.labels, summary)
            if several_formats:
                photos.add(summary)
        sources = [summary.source for summary in taken]
    # Later labels win, so a YOLO file, which takes unlabelled images as empty, leads its folder.
    return sorted(sources, key=lambda s: s.path.parent if s.format.name == "yolo" else s.files[0])


def _without_superseded(sources: list[Source], tree: Tree) -> list[Source]:
    """Pre-labels that nobody has changed give way to an export that was saved in their folder."""
    for source in list(sources):
        mark = find_mark(source.path)
        if mark and mark.origin.awaits_correction:
            inside = [other for other in sources if other.path.is_relative_to(mark.folder)]
            exports = [other for other in inside if mark.files.isdisjoint(other.files)]
            if exports and source not in exports:
                if not mark.is_unchanged:
                    raise UserError(
                        f"The pre-labels {source} were edited, and {exports[0]} was added beside "
                        "them. Move those that are not your corrections out of the folder."
                    )
                reason = f"it has a model's pre-labels, and {exports[0]} was added since"
                tree.notes.append(printable(f"{source}: not used, as {reason}"))
                sources = [other for other in sources if other is not source]
    return sources


def _suited(sources: list[Source], tree: Tree, task: Task) -> list[Source]:
    """COCO comes with a panoptic file and an instances file for the same images."""
    coco = [source for source in sources if source.format.name == "coco"]
    other = [s for s in coco if ("panoptic" in fold(s.path.name)) != (task == "panoptic")]
    if len(other) == len(coco):
        return sources
    tree.leave_out([source.path for source in other], "it is for another task")
    unsuited = {source.path for source in other}
    return [source for source in sources if source.path not in unsuited]


def _may_overlap(sources: list[Source]) -> bool:
    splits = [source.split for source in sources]
    several_files = len({source.path for source in sources}) > 1
    formats = {source.format.name for source in sources}
    return len(formats) > 1 or (
        several_files and (None in splits or len(set(splits)) < len(splits))
    )


def _summarise(source: Source, finder: ImageFinder) -> _Summary:
    findings, split = Findings(), Split([], [])
    with findings.blaming(source):  # if the source is used, reading it reports this
        split = read_source(source, finder, findings)
    names = [category.name for category in split.categories]
    labels = {
        record["file_name"]: hash(
            frozenset((names[item["category_id"]], *item["bbox"]) for item in record["annotations"])
        )
        for record in split.records
    }
    objects = [item for record in split.records for item in record["annotations"]]
    has_masks = any("segmentation" in item or "segment_id" in item for item in objects)
    has_names = not all(name.isdecimal() or name == UNNAMED for name in names)
    mark = find_mark(source.files[0])
    is_prelabelled = bool(mark and mark.origin.awaits_correction and source.files[0] in mark.files)
    return _Summary(
        source, labels, len(objects), has_masks, has_names, not findings.problems, is_prelabelled
    )


def _best_first(summaries: list[_Summary], task: Task) -> list[_Summary]:
    images: Counter[str] = Counter()
    for summary in summaries:
        images[summary.source.format.name] += len(summary.labels)

    def rank(summary: _Summary) -> tuple[object, ...]:
        source = summary.source
        return (
            not summary.labels,
            summary.is_prelabelled,
            task != "boxes" and not summary.has_masks,
            not summary.has_names,
            source.split is None,
            -images[source.format.name],
            _PREFERRED.index(source.format.name),
            -len(summary.labels),
            len(source.path.name),
        )

    return sorted(summaries, key=rank)


def _repeats_a_file(
    summary: _Summary, by_image: dict[str, _Summary], skip: tuple[str, ...]
) -> str | None:
    """The reason to leave out a file, given those of its format. Versions that differ raise."""
    source = summary.source
    shared = {
        image: other
        for image in summary.labels
        if (other := by_image.get(image))
        and other.source.format is source.format
        and other.source.path != source.path
        and (source.split == other.source.split or None in (source.split, other.source.split))
    }
    if not shared:
        return None
    first = next(iter(shared.values()))
    agrees = all(other.labels[image] == summary.labels[image] for image, other in shared.items())
    if len(shared) == len(summary.labels):
        named_after = source.path.stem.startswith(first.source.path.stem)
        if len(shared) < len(first.labels) and (named_after or agrees):
            return f"it is an excerpt of {first.source}"
        if agrees:
            return f"it has the same labels as {first.source}"
        if first.has_names and not summary.has_names and first.objects == summary.objects:
            return f"{first.source} has as many objects, and names their classes"
    elif agrees and all(other.source.split in ("train", source.split) for other in shared.values()):
        return None
    split = source.split or "train"
    if split in skip or split == "test":
        return f"{first.source} labels the same images"
    raise UserError(
        f"Several files could be the {split} labels. Choose with "
        f"DATASETS.{'TRAIN' if split == 'train' else 'TEST'} FILE, or give one to --data:"
        + bullet_list([first.source, source])
    )


def _repeats_a_format(
    summary: _Summary, taken: list[_Summary], photos: _Photos, by_image: dict[str, _Summary]
) -> str | None:
    if not summary.labels:
        served = any(summary.source.split in (None, other.source.split) for other in taken)
        return "none of its images is there" if served and summary.is_sound else None
    others, absent, empty = set(), 0, 0
    for image, objects in summary.labels.items():
        twin = photos.twin(image)
        if twin is None or by_image[twin].source.format is summary.source.format:
            absent += 1
        else:
            others.add(by_image[twin])
            empty += by_image[twin].labels[twin] == _NO_OBJECTS != objects
    rivals = [other for other in taken if other in others]
    # Reading the labels that the splits were made from would train on the validation photos.
    was_split = summary.source.split is None and any(r.source.split == "val" for r in rivals)
    if absent + empty > len(summary.labels) / 2 or (absent and not was_split):
        return None
    share = f"all but {absent}" if absent else "all"
    return (
        f"its photos are {share} labelled in {', '.join(str(other.source) for other in rivals)} "
        f"({sum(other.objects for other in rivals)} objects there, {summary.objects} here)"
    )
