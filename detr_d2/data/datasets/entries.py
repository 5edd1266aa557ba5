"""Entries: the names by which DATASETS.TRAIN and DATASETS.TEST refer to data."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from detr_d2.config.loading import SPLITS
from detr_d2.data.datasets.discovery import Discovery, discover
from detr_d2.data.datasets.records import Task
from detr_d2.errors import UserError

FIT, HOLDOUT = "::fit", "::holdout"  # the two sides of the automatic split
CHECKED = "::checked"  # ends the name under which an entry is in the catalogs, once it is read
JOIN = " ++ "  # between entries that make up one set


def parts_of(entry: str) -> list[str]:
    return entry.removesuffix(CHECKED).split(JOIN)


def unsplit(part: str) -> str:
    return part.removesuffix(FIT).removesuffix(HOLDOUT)


def with_holdout(train: Sequence[str]) -> tuple[list[str], list[str]]:
    """Training and validation entries of data that has no validation split."""
    wholes = [unsplit(part) for entry in train for part in parts_of(entry)]
    return [whole + FIT for whole in wholes], [JOIN.join(whole + HOLDOUT for whole in wholes)]


def find_splits(
    sources: Sequence[str | Path] | Path,
    task: Task,
    chosen: Mapping[str, Sequence[str]] | None = None,
    hold_out: bool = True,
    skip: tuple[str, ...] = (),
) -> Discovery:
    """Entries by split, for the folders of `--data`. Validation and test are one entry each.

    `chosen` has the user's own entries for a split, which may be the names of other splits.
    With `hold_out`, each source that has no validation split gives up some training images.
    """
    chosen = chosen or {}
    named = {entry for entries in chosen.values() for entry in entries}
    unneeded = tuple(split for split in (*skip, *chosen) if split not in named)
    found: dict[str, list[str]] = {split: [] for split in SPLITS}
    notes = []
    for source in [sources] if isinstance(sources, Path) else sources:
        splits, source_notes = discover(Path(source), task, unneeded)
        notes += source_notes
        if "train" not in splits and "train" not in chosen and not named & set(SPLITS):
            splits["train"] = splits.pop("val" if "val" in splits else "test")
        lacks_val = "train" in splits and "val" not in splits
        if hold_out and lacks_val and ("val" in named or not chosen):
            splits["train"], splits["val"] = with_holdout(splits["train"])
        for split, entries in splits.items():
            found[split] += entries
    for split in ("val", "test"):
        found[split] = [JOIN.join(found[split])] if found[split] else []

    if missing := [split for split in SPLITS if split in named and not found[split]]:
        present = ", ".join(split for split in SPLITS if found[split])
        raise UserError(f"The data has no {missing[0]} split. It has: {present}.")
    result = {split: entries for split, entries in found.items() if entries}
    for split, names in chosen.items():
        result[split] = [part for entry in names for part in found.get(entry, [entry])]
    if hold_out and "val" not in result and "train" in result:
        result["train"], result["val"] = with_holdout(result["train"])
    return Discovery(result, notes)
