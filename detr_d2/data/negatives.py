"""`--negatives`: photos that hold none of the classes, to train on and to count false alarms in."""

import logging
from collections.abc import Sequence
from itertools import compress

import numpy as np

from detr_d2.data.datasets.loading import Data, Records
from detr_d2.data.datasets.records import Record
from detr_d2.data.datasets.splits import ENOUGH_IMAGES, fingerprints_of, hold_out
from detr_d2.data.fingerprints import are_copies, union, with_layout
from detr_d2.data.unlabeled import find_unlabeled
from detr_d2.errors import UserError, bullet_list

logger = logging.getLogger(__name__)


def add_negatives(data: Data, folders: Sequence[str], test_split: Sequence[Records]) -> None:
    """Some join the training set, and others become `data.negatives`: all, without training.

    `test_split` has the dataset's images that are not in `data`. None of them is a negative.
    """
    sets = [data.train, *data.tests.values(), Records(data.unscored), *test_split]
    photos = _new_photos([records for records in sets if records], folders)
    is_unseen = ~are_copies(fingerprints_of(photos), data.seen)
    is_held = np.zeros(len(photos), bool)
    if data.train is None:
        if not (is_held := is_unseen).any():
            raise UserError("The model was trained on every photo of --negatives. Give others.")
    elif data.tests and not (is_held := hold_out(_label_as_empty(photos), data.seen)).any():
        # A fixed camera's empty frames are all near-copies, as will be those that it is to watch.
        wanted = max(1, min(ENOUGH_IMAGES, len(photos) // 3))
        is_new = ~np.isin(fingerprints_of(photos)["digest"], data.seen["digest"])
        is_held[np.flatnonzero(is_new)[:wanted]] = True
    held = list(compress(photos, is_held))
    data.negatives = Records(held) if held else None
    if data.train is None:
        logger.info("Counting false alarms in %d negatives that were not trained on.", len(held))
        return
    # More of them than of labelled images would leave too few steps for the objects.
    trained = list(compress(photos, ~is_held))[: len(data.train)]
    data.train = Records([*data.train, *trained])
    data.seen = union(data.seen, fingerprints_of(trained))
    spare = len(photos) - len(trained) - len(held)
    logger.info(
        "Negatives: %d to train on, %d to choose the threshold by%s.",
        *(len(trained), len(held), f", {spare} more than the labels can balance" if spare else ""),
    )


def _label_as_empty(photos: list[Record]) -> list[Record]:
    """So that the frames of one empty scene are near-copies of each other."""
    no_boxes = np.empty((0, 4))
    return [one | {"fingerprint": with_layout(one["fingerprint"], no_boxes)} for one in photos]


def _new_photos(sets: list[Records], folders: Sequence[str]) -> list[Record]:
    """Each file once, in an order that goes by content, less those that the dataset holds."""
    records = find_unlabeled(folders).records
    by_digest = dict(zip(records.fingerprints["digest"].tolist(), records, strict=True))
    contradicted = []
    for labelled in sets:
        for digest, count in zip(labelled.fingerprints["digest"], labelled.counts, strict=True):
            if (photo := by_digest.pop(int(digest), None)) and count:
                contradicted.append(photo["file_name"])
    if contradicted:
        raise UserError(
            "--negatives is for photos without any of the classes, but the dataset has objects "
            f"labelled in these. Take them out of the folder:{bullet_list(contradicted)}"
        )
    photos = [by_digest[digest] for digest in sorted(by_digest)]
    # Only a warning, as a fixed camera's empty frame can pass for a copy of a labelled one.
    is_copy = are_copies(fingerprints_of(photos), union(*(one.fingerprints for one in sets)))
    if copies := [photo["file_name"] for photo in compress(photos, is_copy)]:
        logger.warning(
            "Leaving out %d negatives that look like copies of the dataset's photos:%s",
            *(len(copies), bullet_list(copies)),
        )
    if is_copy.all():
        raise UserError("The dataset holds every photo of --negatives already. Leave it out.")
    return list(compress(photos, ~is_copy))
