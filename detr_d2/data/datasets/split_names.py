"""Which split a name means: `test_images` is one, and `test_tube` only beside another."""

import os
import re
from collections import defaultdict
from functools import cache
from pathlib import Path

from detr_d2.data.images import SUFFIXES

SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
    "eval": "eval",  # the validation split, or the test split beside one
    "evaluation": "eval",
}
# Words that tell nothing about what the photos show.
_FILLER = re.compile(
    r"(data|dataset|set|subset|split|fold|part|batch|file|image|img|photo|picture|frame|label"
    r"|annotation|annot|ann|box|bbox|mask|instance|class|xml|json)s?"
    r"|boxes|panoptic|semantic|coco|voc|yolo|csv|tsv|txt|zip|obj|gt|dev|."
)


def split_named(name: str) -> str | None:
    """The split that a name speaks of, as `instances_val2017` does."""
    splits = {SPLIT_WORDS[word] for word in _words(name) if word in SPLIT_WORDS}
    return splits.pop() if len(splits) == 1 else None


class SplitFinder:
    """Lists each folder once, however many paths it is asked about."""

    def __init__(self) -> None:
        self._neighbours = cache(_neighbours)
        self.passed_over: set[Path] = set()  # they speak of a split, and got none

    def split_of(self, path: Path, root: Path) -> str | None:
        """The split that the innermost name below `root` means."""
        below = [path, *path.parents][: len(path.relative_to(root).parts)]
        named = {place: split for place in below if (split := split_named(place.name))}
        for place, split in named.items():
            if self._is_meant(place, split):
                return split
        self.passed_over.update(place for place, split in named.items() if split != "train")
        return None

    def _is_meant(self, place: Path, split: str) -> bool:
        """In doubt it is, as training on a test set does more harm than holding one folder out."""
        if _words(place.name)[0] not in SPLIT_WORDS or not (subject := _subject(place.name)):
            return True
        subjects = self._neighbours(place.parent, place.suffix if place.is_file() else None)
        return bool(subjects.keys() - {split, None}) or subject in subjects.get(None, ())


def _words(name: str) -> list[str]:
    return re.findall("[a-z]+", name.lower())


def _subject(name: str) -> str:
    return " ".join(w for w in _words(name) if w not in SPLIT_WORDS and not _FILLER.fullmatch(w))


def _neighbours(folder: Path, suffix: str | None) -> dict[str | None, set[str]]:
    """By the split that they speak of, the subjects of its folders and its files of that suffix."""
    subjects = defaultdict(set)
    for name in os.listdir(folder) if folder.is_dir() else []:
        is_skipped = name.startswith(".") or name.lower().endswith(SUFFIXES)
        if not is_skipped and (Path(name).suffix == suffix or (folder / name).is_dir()):
            subjects["train" if "train" in name.lower() else split_named(name)].add(_subject(name))
    return subjects
