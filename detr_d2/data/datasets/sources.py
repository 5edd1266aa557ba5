"""What a label format provides, and how its files fall into splits."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from detr_d2.data.datasets.locating import (
    as_uploaded,
    child,
    fold,
    photo_stems,
)
from detr_d2.data.datasets.parsing import read_lines
from detr_d2.data.datasets.records import Category, Findings, Record, Split, printable
from detr_d2.data.datasets.split_names import SPLIT_WORDS, SplitFinder


@dataclass
class Source:
    """The labels of one split in one format. An entry stands for one source."""

    format: "Format"
    path: Path  # a label file, or the folder that was surveyed
    part: str  # tells the sources of one path apart, and follows `::` in the entry
    split: str | None
    files: list[Path]
    root: Path  # no image is looked for by name outside it
    unreadable: list[str] = field(default_factory=list)  # listed in the split, without labels

    def __str__(self) -> str:
        return f"{self.path}::{self.part}" if self.part else str(self.path)


@dataclass
class Tree:
    """The files below a folder, while the formats take theirs. Paths are absolute."""

    folder: Path
    root: Path
    images: list[str]
    unclaimed: dict[Path, "Format | None"]  # each with the format that recognises it
    notes: list[str] = field(default_factory=list)
    labelled: list[Path] = field(default_factory=list)  # a file of each source found so far
    per_image: dict["Format", list[Path]] = field(default_factory=dict)  # used or not
    splits: SplitFinder = field(default_factory=SplitFinder)

    @cached_property
    def _image_stems(self) -> set[str]:
        stems = {fold(os.path.splitext(os.path.basename(path))[0]) for path in self.images}
        return stems | set(map(as_uploaded, stems))

    def has_image_named_like(self, file: Path) -> bool:
        return not self._image_stems.isdisjoint(photo_stems(file))

    def split_of(self, path: Path) -> str | None:
        return self.splits.split_of(path, self.folder)

    def claim(self, files: Iterable[Path]) -> None:
        for file in files:
            self.unclaimed.pop(file, None)

    def leave_out(self, files: Sequence[Path], reason: str) -> None:
        """Names the files in the notes: a few one by one, and more by their folder."""
        by_folder = defaultdict(list)
        for file in files:
            by_folder[file.parent, file.suffix].append(file)
        for first, *others in by_folder.values():
            many = [f"{first} and {len(others)} more files beside it"]
            names = many if len(others) > 2 else [first, *others]
            self.notes += [printable(f"{name}: not used, as {reason}") for name in names]
        self.claim(files)


Writer = Callable[[Path, list[Category], Mapping[str, list[Record]]], None]


class Format(NamedTuple):
    """`read` gives images' names as the labels have them, and leaves judging to the validator.

    `write` gets records whose images already lie in `image_folder`.
    """

    name: str
    title: str
    suffixes: tuple[str, ...]
    recognise: Callable[[Path, bytes], bool]  # from a file's name and (much of its) content
    group: Callable[["Format", list[Path], Tree], list[Source]]  # the recognised files
    read: Callable[[Source, Findings], Split]
    write: Writer | None = None
    image_folder: str = "{split}/images"
    names_images: bool = True  # False if `read` gives the images' real paths


def one_source_a_file(format: Format, files: list[Path], tree: Tree) -> list[Source]:
    """For formats in which a file labels many images."""
    return [Source(format, f, "", tree.split_of(f), [f], tree.root) for f in files]


def by_subset(source: Source, splits: set[str]) -> list[Source]:
    """For a file that says itself which split each image is in."""
    parts = [replace(source, part=split, split=split) for split in sorted(splits)]
    return parts if len(parts) > 1 else [source]


def one_source_a_split(format: Format, files: list[Path], tree: Tree) -> list[Source]:
    """For formats with a file an image. Lists such as `val.txt` count for more than folders."""
    if not files:
        return []
    folders = {file.parent for file in files}
    # An empty or damaged file is known by the company that it keeps.
    files = sorted(
        files
        + [
            file
            for file, owner in tree.unclaimed.items()
            if owner is None
            and file.suffix.lower() in format.suffixes
            and tree.has_image_named_like(file)
            and (file.parent in folders or _is_empty_text(file))
        ]
    )
    folders = {file.parent for file in files}
    tree.per_image[format] = files
    sources: dict[str | None, Source] = {}

    def source_of(split: str | None) -> Source:
        part = f"{format.name}:{split}" if split else format.name
        return sources.setdefault(split, Source(format, tree.folder, part, split, [], tree.root))

    lists = _split_lists(tree)
    below = defaultdict(list)
    for file in files if lists else []:
        for base in lists.keys() & set(file.parents):
            below[base].append(file)
    listed: set[Path] = set()
    for base, members in below.items():
        for split, listing in lists[base].items():
            found, absent = files_listed(listing, members, base)
            # KITTI numbers the unlabelled images of `testing/` like those of `training/`.
            is_apart = split == "test" and child(base, "testing").is_dir()
            if found and not (is_apart and tree.splits.split_of(found[0], base) == "train"):
                source_of(split).files += found
                source_of(split).unreadable += absent
                listed.update(found)
                tree.claim([listing])

    listed_folders = {file.parent for file in listed}
    unlisted = [file for file in files if file not in listed]
    tree.leave_out([f for f in unlisted if f.parent in listed_folders], "no split's list has it")
    splits = {folder: tree.split_of(folder) for folder in folders - listed_folders}
    for file in unlisted:
        if file.parent in splits:
            source_of(splits[file.parent]).files.append(file)
    return list(sources.values())


def _is_empty_text(file: Path) -> bool:
    return file.suffix.lower() == ".txt" and file.is_file() and not file.stat().st_size


def list_base(listing: Path) -> Path:
    """The folder whose labels a list speaks of."""
    sets = [folder for folder in listing.parents[:2] if fold(folder.name) == "imagesets"]
    return sets[0].parent if sets else listing.parent


def files_listed(listing: Path, files: list[Path], base: Path) -> tuple[list[Path], list[str]]:
    """The label files that a list of stems or image paths names, and the lines that name none."""
    by_tail = defaultdict(list)
    for file in files:
        parts = fold(os.path.splitext(str(file)[len(str(base)) + 1 :])[0]).split(os.sep)
        for start in range(len(parts)):
            by_tail["/".join(parts[start:])].append(file)
    found, absent = [], []
    for number, line in enumerate(read_lines(listing), 1):
        name = fold(line).replace("\\", "/")
        spellings = [name.split("/"), os.path.splitext(name)[0].split("/")]
        tails = ("/".join(parts[start:]) for parts in spellings for start in range(len(parts)))
        candidates = next(filter(None, map(by_tail.get, tails)), [])
        if len(candidates) > 1:
            usual = [file for file in candidates if fold(file.parent.name) == "annotations"]
            candidates = usual or candidates
        if len(candidates) == 1:
            found += candidates
        elif line:
            reason = f"could be {candidates[0]} or {candidates[1]}" if candidates else "are missing"
            absent.append(printable(f"{listing}, line {number}: the labels of {line} {reason}"))
    return list(dict.fromkeys(found)), absent


def _split_lists(tree: Tree) -> dict[Path, dict[str, Path]]:
    """By the folder that they speak of. VOC's lists for other tasks are passed over."""
    lists: dict[Path, dict[str, Path]] = defaultdict(dict)
    for file, owner in tree.unclaimed.items():
        word = fold(file.stem)
        is_list = file.suffix.lower() == ".txt" and (word in SPLIT_WORDS or word == "trainval")
        in_sets = fold(file.parent.parent.name) == "imagesets"
        other_task = in_sets and fold(file.parent.name) != "main"
        if is_list and owner is None and not other_task and file.read_bytes().strip():
            lists[list_base(file)][SPLIT_WORDS.get(word, word)] = file
    for splits in lists.values():
        if (both := splits.pop("trainval", None)) and not {"train", "val"} <= splits.keys():
            splits.pop("val", None)
            splits["train"] = both
    return lists
