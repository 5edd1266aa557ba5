"""Checkpoints of format 1, which knew their training data only by a digest of all of it."""

import hashlib
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from detr_d2.data.datasets.loading import Records
from detr_d2.data.datasets.locating import fold
from detr_d2.data.datasets.records import Category, Record

PIXEL_RANGE = [0.0, 0.0]  # the full range of each file's type


def hold_out(records: Sequence[Record]) -> np.ndarray:
    """Format 1's automatic split, which went by file names."""
    paths = [Path(fold(record["file_name"])) for record in records]
    repeats = Counter(path.stem for path in paths)
    names = [
        f"{path.parent.name}/{path.stem}"
        if repeats[path.stem] > 1
        else path.stem.partition(".rf.")[0]
        for path in paths
    ]
    digests = [hashlib.blake2b(os.fsencode(name), digest_size=4).digest() for name in names]
    draws = np.array([int.from_bytes(digest) / 2**32 for digest in digests])
    held = draws < 0.2
    held[draws.argmin()] = True
    held[len(draws) - 1 - draws[::-1].argmax()] = False
    return held


def records_digest(records: Records) -> str:
    arrays = (records.image_sizes, records.counts, records.labels, records.box_sizes)
    return hashlib.sha256(b"".join(values.tobytes() for values in arrays)).hexdigest()


def data_digest(train: Records, classes: Sequence[Category]) -> str:
    names = ascii([category.name for category in classes])
    return hashlib.sha256((names + records_digest(train)).encode()).hexdigest()


def photos_digest(paths: Sequence[str]) -> str:
    """Pretraining's, of the names of all readable images in the order of a walk."""
    in_order = sorted(paths, key=lambda path: (Path(path).parent.parts, Path(path).name))
    return hashlib.sha256(os.fsencode("/".join(map(os.path.basename, in_order)))).hexdigest()


def upgraded_training(state: dict[str, Any]) -> dict[str, Any]:
    """The state of a numbered checkpoint under today's names. `data` stays the digest."""
    state = dict(state, config={"INPUT.PIXEL_RANGE": PIXEL_RANGE} | state["config"])
    state["optimizer"] = state.pop("updater")
    if self_training := state.get("hooks", {}).get("SelfTraining"):
        self_training["pseudo_labels"] = self_training.pop("guesses")
    return state
