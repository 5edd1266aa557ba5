"""Finding one picture in two files by its pixels, for where a mistake would lose labels."""

from collections.abc import Sequence

import cv2
import numpy as np

from detr_d2.data.datasets.records import Record
from detr_d2.data.fingerprints import COPY_DISTANCE, nearest, stacked, union
from detr_d2.data.images import read_image

_MAX_SIDE = 768
_MAX_DIFFERENCE = 16  # grey levels, after smoothing; resizing and encoding stay below it


def find_same_pictures(records: Sequence[Record], others: Sequence[Record]) -> dict[int, int]:
    """From an index into `records` to that of the same file, resized or encoded anew, in `others`.

    A flipped or shifted copy is another picture, and so is the next frame of a video.
    """
    if not records or not others:
        return {}
    images, known = (stacked(r["fingerprint"] for r in side) for side in (records, others))
    index_by_digest = {digest: index for index, digest in enumerate(known["digest"].tolist())}
    matches = {
        row: index_by_digest[digest]
        for row, digest in enumerate(images["digest"].tolist())
        if digest in index_by_digest
    }
    distances, indices = (values[:, 0] for values in nearest(images, known, 1))
    is_candidate = (distances < COPY_DISTANCE) & images["sketch"].any(1)
    is_candidate[list(matches)] = False
    rows = np.flatnonzero(is_candidate)
    if len(rows) and len(everything := union(images, known)) > 2:
        # Frames of a still scene differ only by noise, but no two are nearer than a third is.
        sides = images[rows], known[indices[rows]]
        third_distances = np.minimum(*(nearest(side, everything, 3)[0][:, -1] for side in sides))
        rows = rows[distances[rows] < third_distances / 2]
    for row in rows.tolist():
        if have_same_pixels(records[row]["file_name"], others[indices[row]]["file_name"]):
            matches[row] = int(indices[row])
    return matches


def have_same_pixels(path: str, other_path: str) -> bool:
    """Whether no region differs by more than resizing and encoding explain."""
    images = [read_image(file, shrink_to=2 * _MAX_SIDE) for file in (path, other_path)]
    height, width = (np.minimum(images[0].shape, images[1].shape)[:2] // 2).clip(1, _MAX_SIDE)
    first, second = (
        cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA).astype(np.float32)
        for image in images
    )
    difference = cv2.GaussianBlur(first - second, (0, 0), 1.5)  # [height, width, 3]
    # JPEG keeps colour at a lower resolution and quality than brightness.
    grey_difference = np.abs(cv2.cvtColor(difference, cv2.COLOR_RGB2GRAY)).max()
    return bool(max(grey_difference, np.abs(difference).max() / 3) <= _MAX_DIFFERENCE)
