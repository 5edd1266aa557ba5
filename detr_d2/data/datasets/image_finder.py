"""From the names in label files to the images on disk, whatever machine they were written on.

A name that does not resolve as written is looked up by its longest tail. Cameras number their
files alike, so a match that may be another photo of that name counts as missing.
"""

import filecmp
import os
import re
from collections import defaultdict
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from detr_d2.data.datasets.locating import (
    DRAWING_FOLDER,
    IMAGE_FOLDER,
    LABEL_FOLDER,
    UPLOAD_PREFIX,
    absolute,
    as_uploaded,
    fold,
    holds_only_labels,
)
from detr_d2.data.datasets.records import MALFORMED, Findings, Record, Split, blame
from detr_d2.data.datasets.split_names import SplitFinder
from detr_d2.data.images import SUFFIXES, probe, walk
from detr_d2.errors import UserError

_AS_WRITTEN = 1000  # closer than any tail
_UPLOADED = "\0"  # marks a stem as Label Studio spells it, which no other name may match
_NUMBER = re.compile(r"\d+")
Tail = tuple[str, ...]  # the last folders of a path, and its stem


class Place(NamedTuple):
    """Where the images of some labels may be."""

    home: Path  # the labels' own folder
    scope: Path  # the nearest folder from there up that holds images
    split: str | None
    usual: list[str]  # what the names may be relative to


class Match(NamedTuple):
    path: str
    closeness: int  # the length of the tail that it shares with the name
    name: str  # that it was found by
    second_choice: bool = False  # found by the name inside a label file, not by the file's own


class ImageFinder:
    """Lists each folder once, however many label files it is asked about."""

    def __init__(self) -> None:
        self._splits = SplitFinder()
        self._index = cache(partial(_index, self._splits))
        self._holds_only_labels = cache(holds_only_labels)
        self._place = cache(self._find_place)
        self._has_photos = cache(_has_photos)

    def scope(self, folder: Path, root: Path) -> Path:
        while root in folder.parents and self._holds_only_labels(folder):
            folder = folder.parent
        return folder

    def locate(self, split: Split, labels: Path, root: Path, findings: Findings) -> None:
        """Gives each record its image's path, or moves it to `split.unreadable`."""
        labels = absolute(labels)
        matches: dict[int, Match] = {}
        reasons: dict[int, object] = {}
        places = []
        for number, record in enumerate(split.records):
            if "label_file" in record:
                place = self._place(os.path.dirname(record["label_file"]), "", root)
            else:
                place = self._place(str(labels.parent), labels.name, root)
            places.append(place)
            try:
                if match := self._match(record, place):
                    matches[number] = match
            except MALFORMED as error:
                reasons[number] = error
        self._drop_namesakes(matches, places)
        for number, record in enumerate(split.records):
            if number not in matches and _is_absolute_file(name := record["file_name"]):
                matches[number] = Match(name, _AS_WRITTEN, name, "label_file" in record)
        _settle_claims(matches, split.records, findings)

        found = []
        for number, record in enumerate(split.records):
            record.pop("label_file", None)
            save_embedded = record.pop("embedded", None)
            if number in matches:
                record["file_name"] = matches[number].path
            elif save_embedded:
                record["file_name"] = save_embedded()
            else:
                reason = f"the image {record['file_name']} is missing from {places[number].scope}"
                split.unreadable.append(blame(record["source"], reasons.get(number, reason)))
                continue
            found.append(record)
        split.records = found

    def _find_place(self, folder: str, file_name: str, root: Path) -> Place:
        home = absolute(folder)
        scope = self.scope(home, root)
        own = re.sub("^(instances|panoptic)_", "", Path(file_name).stem)
        usual = [home, home / "images", scope / own, scope / "images" / own, scope]
        split = self._splits.split_of(home / file_name, scope)
        return Place(home, scope, split, [str(p) for p in dict.fromkeys(usual) if p.is_dir()])

    def _match(self, record: Record, place: Place) -> Match | None:
        name = record["file_name"].strip().replace("\\", "/")
        if label_file := record.get("label_file"):
            own = str((place.home / Path(label_file).stem).relative_to(place.scope))
            if match := self._by_tail(own, place, preferred=name):
                return match
        if not os.path.isabs(name):
            for folder in place.usual:
                if os.path.isfile(path := os.path.normpath(os.path.join(folder, name))):
                    return Match(path, _AS_WRITTEN, name, bool(label_file))
        url = unquote(name).replace("\\", "/").replace("?d=", "/").partition("?")[0]
        uploads = (UPLOAD_PREFIX.sub(mark, url) for mark in ("", _UPLOADED))
        for spelling in dict.fromkeys([name, url, *uploads]):
            stem, suffix = os.path.splitext(spelling)
            if suffix.lower() not in SUFFIXES:
                stem, suffix = spelling, ""
            if match := self._by_tail(stem, place, suffix):
                # A copy of the dataset uses its own images; the original's path settles the rest.
                is_placed = match.closeness > 1 or os.path.dirname(match.path) in place.usual
                is_copy = is_placed and not Path(name).is_relative_to(place.scope)
                if is_copy or not _is_absolute_file(name):
                    return match._replace(name=name, second_choice=bool(label_file))
        if _is_absolute_file(name):
            return Match(name, _AS_WRITTEN, name, bool(label_file))
        return None

    def _by_tail(
        self, name: str, place: Place, suffix: str = "", preferred: str = ""
    ) -> Match | None:
        """`name` has no suffix. Of several that are as close, one called `preferred` wins."""
        index, tail = self._index(place.scope, place.split), _tail(name)
        # If the name's folder is here, a file in any other folder is another photo.
        folder_is_here = len(tail) > 1 and tail[-2] != "*" and (tail[-2], "") in index
        own_folders = (*tail[-2:-1], *_tail(f"{str(place.home)[len(str(place.scope)) :]}/")[:-1])
        for start in range(len(tail) - folder_is_here):
            paths = [
                path
                for path in index.get(tail[start:], ())
                if path.lower().endswith(suffix.lower())
                and (len(tail) - start > 1 or not self._is_mask(path, place))
                and not _is_in_series(path, own_folders, place)
            ]
            if len(paths) > 1:
                paths = [p for p in paths if os.path.dirname(p) == str(place.home)] or paths
                paths = [p for p in paths if not _is_drawing(p, place.scope)] or paths
                wanted = fold(os.path.basename(preferred))
                paths = [p for p in paths if fold(os.path.basename(p)) == wanted] or paths
                paths = [p for p in paths if os.path.dirname(p) in place.usual] or paths
                stem = fold(os.path.basename(name))
                paths = [p for p in paths if fold(Path(p).stem) == stem] or paths
            if not all(filecmp.cmp(paths[0], path, shallow=False) for path in paths[1:]):
                raise ValueError(f"{name}{suffix} could be any of {', '.join(paths[:5])}")
            if paths:
                return Match(paths[0], len(tail) - start, os.path.join(place.scope, name))
        return None

    def _is_mask(self, path: str, place: Place) -> bool:
        """A folder called `masks` may hold photos of masks: JPEGs, or all the images there are."""
        if not (path.lower().endswith(".png") and _is_drawing(path, place.scope)):
            return False
        with suppress(UserError):
            return self._has_photos(place.scope) or probe(path).is_label_map
        return True

    def _drop_namesakes(self, matches: dict[int, Match], places: list[Place]) -> None:
        """Names of one folder lead to one folder, or to several that share no names."""
        groups = defaultdict(list)
        for number, match in matches.items():
            groups[places[number].home, os.path.dirname(match.name)].append(number)
        for numbers in groups.values():
            if len({os.path.dirname(matches[number].path) for number in numbers}) == 1:
                continue
            place = places[numbers[0]]
            index = self._index(place.scope, place.split)
            passed_over = {
                os.path.dirname(path)
                for number in numbers
                for path in index.get(_tail(Path(matches[number].path).stem), ())
                if os.path.dirname(path) != os.path.dirname(matches[number].path)
            }
            closest = max(matches[number].closeness for number in numbers)
            names_a_folder = "/" in matches[numbers[0]].name and closest > 1
            for number in numbers:
                match = matches[number]
                doubtful = names_a_folder or os.path.dirname(match.path) in passed_over
                if doubtful and (match.closeness < closest or closest == 1):
                    del matches[number]


def _settle_claims(matches: dict[int, Match], records: list[Record], findings: Findings) -> None:
    """A file that several names lead to belongs to the closest."""
    claims = defaultdict(list)
    for number, match in matches.items():
        claims[match.path].append(number)
    for path, numbers in claims.items():
        if len(numbers) == 1:
            continue
        rank = {n: (not matches[n].second_choice, matches[n].closeness) for n in numbers}
        best = max(rank.values())
        winners = {matches[n].name: records[n]["source"] for n in numbers if rank[n] == best}
        if len(winners) > 1 and best[1] != _AS_WRITTEN:
            first, second, *_ = winners.values()
            findings.add(first, f"both it and {second} could be the labels of {path}")
        for number in numbers:
            if rank[number] < best:
                del matches[number]


def _is_absolute_file(name: object) -> bool:
    return isinstance(name, str) and os.path.isabs(name) and os.path.isfile(name)


def _tail(name: str) -> Tail:
    """`labels/day1/a` and `images/day1/a` have one tail."""
    *folders, stem = fold(name).replace(" ", "_").split("/")
    return (*(_plain_folder(folder) for folder in folders if folder not in ("", ".")), stem)


@cache
def _plain_folder(name: str) -> str:
    kind = LABEL_FOLDER.match(name) or IMAGE_FOLDER.match(name)
    return "*" + name[kind.end() :] if kind else name


def _has_photos(scope: Path) -> bool:
    return not all(_is_drawing(path, scope) for path in walk(scope))


def _is_drawing(path: str, scope: Path) -> bool:
    *folders, _ = fold(path[len(str(scope)) :]).split(os.sep)
    return any(map(DRAWING_FOLDER.fullmatch, folders))


def _is_in_series(path: str, own_folders: Tail, place: Place) -> bool:
    """Whether it lies in `cam1` where `cam2` was meant."""
    folders = _tail(path[len(str(place.scope)) :])[:-1]
    meant = {_NUMBER.sub("#", folder) for folder in own_folders if folder not in folders} - {"#"}
    return any(_NUMBER.sub("#", f) in meant for f in folders if f not in own_folders)


def _index(finder: SplitFinder, scope: Path, split: str | None) -> dict[Tail, list[str]]:
    """If the split has a folder of images, a namesake in another split's is another photo."""
    paths = list(walk(scope))
    folders = set(map(os.path.dirname, paths))
    splits = {folder: finder.split_of(Path(folder), scope) for folder in folders}
    if split is not None and split in splits.values():
        paths = [path for path in paths if splits[os.path.dirname(path)] in (None, split)]
    index = defaultdict(list)
    for path in paths:
        tail = _tail(os.path.splitext(path[len(str(scope)) :])[0])
        for start in range(len(tail)):
            index[tail[start:]].append(path)
        if (uploaded := as_uploaded(tail[-1])) != tail[-1]:
            index[(_UPLOADED + uploaded,)].append(path)
        index.setdefault((*tail[-2:-1], ""), [])  # says that its folder is here
    return index
