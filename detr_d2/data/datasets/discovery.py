"""From `--data DIR` to entries by split, with a note for each label file that is not used."""

import os
from pathlib import Path
from typing import NamedTuple

from detr_d2.data.datasets.archives import is_zip, unpack
from detr_d2.data.datasets.image_finder import ImageFinder
from detr_d2.data.datasets.locating import absolute, dataset_root
from detr_d2.data.datasets.model_labels import find_mark
from detr_d2.data.datasets.overlaps import choose_sources
from detr_d2.data.datasets.records import MALFORMED, Task, blame, printable
from detr_d2.data.datasets.sources import Source, list_base
from detr_d2.data.datasets.split_names import split_named
from detr_d2.data.datasets.survey import READABLE, survey
from detr_d2.errors import UserError, bullet_list

Splits = dict[str, list[str]]
ROOT_MARK = "/./"  # in an entry, it ends the folder in which the images are to be looked for


class Discovery(NamedTuple):
    splits: Splits  # entries by train, val and test; only those that exist
    notes: list[str]  # each label file that is not used, with the reason


def discover(folder: Path, task: Task, skip: tuple[str, ...] = ()) -> Discovery:
    """The splits in `skip` are not needed, so their files need not be unambiguous."""
    if not folder.exists():
        raise UserError(f"There is no {folder}. Give the folder that holds images and labels.")
    try:
        found, notes = _find_entries(folder, task, skip)
    except MALFORMED as error:
        raise UserError(blame(folder, error)) from error
    if not found:
        raise UserError(
            f"{folder} has no labels that can be read. These can: {READABLE}.{bullet_list(notes)}"
        )
    has_val = any(split == "val" for split, _ in found)
    meanings = {None: "train", "eval": "test" if has_val else "val"}
    splits: Splits = {}
    for split, entry in found:
        if " ++ " in entry:
            raise UserError(f"Rename {entry}: ' ++ ' joins datasets, and cannot be in a path.")
        splits.setdefault(meanings.get(split, str(split)), []).append(entry)
    return Discovery(splits, notes)


def _find_entries(
    given: Path, task: Task, skip: tuple[str, ...]
) -> tuple[list[tuple[str | None, str]], list[str]]:
    on_disk = unpack(given) if is_zip(given) else given
    sources, tree = survey(on_disk)
    if is_zip(given) and sources and not tree.images and not _holds_images(sources):
        raise UserError(f"{given} has labels but no images. Unpack it beside the images.")
    if on_disk.is_file() and len(sources) == 1:
        sources[0].split = None  # whatever its name, it is all the data
    finder = ImageFinder()
    shown = given.parent if on_disk.is_file() else given
    found = [
        (source.split, _entry(source, tree.folder, shown, finder))
        for source in choose_sources(sources, tree, task, skip, finder)
    ]
    archives = [file for file in tree.unclaimed if is_zip(file)]
    if found and archives and not tree.images and not _holds_images(sources):
        raise UserError(f"{given} has labels but no images. Unpack {archives[0]} there.")
    for archive in archives:
        mark = find_mark(archive)
        if (
            mark
            and mark.origin.awaits_correction
            and mark.is_unchanged
            and not mark.has_more_labels
        ):
            raise UserError(
                f"{mark.folder} holds uncorrected pre-labels, and {archive.name}. If that is the "
                "export of your corrections, unpack it there; if not, move it away."
            )
    if found:
        tree.leave_out(archives, "there are labels outside it. To add it, give it to --data too")
    elif not is_zip(given):
        tree.claim(archives)
        for archive in archives:
            inside, notes = _find_entries(given / archive.relative_to(tree.folder), task, skip)
            named = tree.splits.split_of(archive, archive.parent)
            found += [(split or named, entry) for split, entry in inside]
            tree.notes += notes if inside else [f"{archive}: not used, as it has no labels", *notes]
    if not on_disk.is_file():
        for place in sorted(tree.splits.passed_over):
            cure = f"If it is one, call it `{split_named(place.name)}`"
            tree.notes.append(printable(f"{place}: not taken for a split. {cure}"))
    unknown = [file for file in tree.unclaimed if list_base(file) == file.parent]  # not VOC's lists
    tree.leave_out(unknown, "it is in none of the formats that can be read")
    if not is_zip(given):
        return found, tree.notes
    return found, [note.replace(str(tree.folder), str(given)) for note in tree.notes]


def _holds_images(sources: list[Source]) -> bool:
    return any(source.format.name == "labelme" for source in sources)


def _entry(source: Source, folder: Path, shown: Path, finder: ImageFinder) -> str:
    """`shown` is `folder` as the user spelled it."""
    below = source.path.relative_to(folder)
    path = str(shown / below)
    if source.path.is_file() and source.format.names_images:
        home, by_itself = source.path.parent, dataset_root(source.path)
        if finder.scope(home, by_itself) != finder.scope(home, source.root):
            root = shown if source.root == folder else absolute(source.root)
            path = f"{root}{ROOT_MARK}{os.path.relpath(source.path, source.root)}"
    return f"{path}::{source.part}" if source.part else path
