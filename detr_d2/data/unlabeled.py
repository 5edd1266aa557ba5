"""Folders of images without labels."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from detr_d2.data.datasets.loading import Records
from detr_d2.data.datasets.records import Record
from detr_d2.data.fingerprints import are_copies, find_near_copies, nearest
from detr_d2.data.images import ImageInfo, probe_all, walk
from detr_d2.errors import UserError, bullet_list

logger = logging.getLogger(__name__)


class Unlabeled(NamedTuple):
    paths: list[str]
    records: Records  # the same photos, without objects
    non_photos: list[str]


def find_unlabeled(folders: Sequence[str]) -> Unlabeled:
    paths: list[str] = []
    for folder in folders:
        if not Path(folder).is_dir():
            raise UserError(f"There is no folder {folder}. Give a folder of images.")
        paths += walk(Path(folder).absolute())
    photos, non_photos = read_photos(paths)
    if len(photos) < 2:
        raise UserError(f"{', '.join(folders)} has {len(photos)} readable photos; give at least 2.")
    return Unlabeled([photo["file_name"] for photo in photos], Records(photos), non_photos)


def read_photos(paths: Sequence[str]) -> tuple[list[Record], list[str]]:
    """Records of the readable photos, and the paths of masks and of our own drawings."""
    probed = dict(zip(paths, probe_all(paths), strict=True))
    if skipped := [info for info in probed.values() if isinstance(info, UserError)]:
        logger.warning("Skipping %d unreadable images:%s", len(skipped), bullet_list(skipped, 100))
    infos = {path: info for path, info in probed.items() if isinstance(info, ImageInfo)}
    photos = {path: info for path, info in infos.items() if not info.is_drawing}
    # Where all look like masks, they are the user's pictures: line drawings or scans, say.
    photos = {path: info for path, info in photos.items() if not info.is_label_map} or photos
    if non_photos := [path for path in infos if path not in photos]:
        logger.info(
            "Leaving out %d masks and drawings:%s", len(non_photos), bullet_list(non_photos, 3)
        )
    return [_record(path, info) for path, info in photos.items()], non_photos


def without_labelled(photos: Unlabeled, train: np.ndarray, scored: np.ndarray) -> Unlabeled:
    """`train` and `scored` are the fingerprints of training images, and of validation and test."""
    fingerprints = photos.records.fingerprints
    is_labelled = are_copies(fingerprints, train) | are_copies(fingerprints, scored)
    if len(scored):  # the video frames around a scored one would give it away too
        to_scored, to_train = (
            nearest(fingerprints, known, 1, "spectrum")[0][:, 0] for known in (scored, train)
        )
        rows = find_near_copies(fingerprints, scored, any_objects=True)[:, 0]
        is_labelled[rows[to_scored[rows] < to_train[rows]]] = True
    if is_labelled.all():
        raise UserError("Every image in --unlabeled is a training or validation image already.")
    logger.info(
        "Self-training on %d unlabeled images; %d copies of labelled ones are left out.",
        *((~is_labelled).sum(), is_labelled.sum()),
    )
    kept = [photos.records[index] for index in np.flatnonzero(~is_labelled).tolist()]
    return Unlabeled([record["file_name"] for record in kept], Records(kept), photos.non_photos)


def _record(path: str, info: ImageInfo) -> Record:
    return Record(
        file_name=path,
        image_id=path,
        width=info.upright[0],
        height=info.upright[1],
        annotations=[],
        source=path,
        fingerprint=info.fingerprint,
        levels=info.levels,
    )
