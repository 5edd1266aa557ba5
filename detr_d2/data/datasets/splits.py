"""Holding images out for validation, so that none of them is a near-copy of a training image."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from detr_d2.data.datasets.records import Record
from detr_d2.data.fingerprints import are_copies, find_near_copies, nearest, stacked

HOLDOUT_SHARE = 0.2
# Fewer than these cannot tell a better model or threshold from a luckier one.
ENOUGH_IMAGES, ENOUGH_OBJECTS = 10, 20


def are_enough(images: int, objects: int) -> bool:
    return images >= ENOUGH_IMAGES and objects >= ENOUGH_OBJECTS


def fingerprints_of(records: Sequence[Record]) -> np.ndarray:
    return stacked(record["fingerprint"] for record in records)


def normalized_boxes(record: Record) -> np.ndarray:
    """[N, 4], corners."""
    corners = np.array([item["bbox"] for item in record["annotations"]]).reshape(-1, 4)
    return corners / ([record["width"], record["height"]] * 2)


def hold_out(records: Sequence[Record], seen: np.ndarray) -> np.ndarray:
    """Which records to validate on: [records]. None is a pre-label or among the `seen` images.

    A group of near-copies goes by a hash of its content, so adding, renaming or relabelling images
    moves few others. Small sets and missing classes are then topped up, in the same order.
    """
    fingerprints = fingerprints_of(records)
    is_prelabel = np.array([record.get("is_predicted", False) for record in records], bool)
    is_free = ~is_prelabel & ~are_copies(fingerprints, seen)
    labelled_count = len(records) - int(is_prelabel.sum())
    groups = [group for group in _groups(records) if is_free[group].all()]
    draws = [_draw(fingerprints["digest"][group].min()) for group in groups]
    ranked = sorted(zip(draws, groups, strict=True))
    classes = [{a["category_id"] for a in r["annotations"] if not a["iscrowd"]} for r in records]
    in_training = Counter(label for labels in classes for label in labels)
    held, in_validation = np.zeros(len(records), bool), Counter[int]()
    wanted = max(1, min(ENOUGH_IMAGES, labelled_count // 3))
    count = 0
    for topping_up in (False, True):
        most = labelled_count * (0.5 if topping_up else 0.35)
        for draw, group in ranked:
            labels = Counter(label for index in group for label in classes[index])
            is_needed = count < wanted or any(label not in in_validation for label in labels)
            is_chosen = is_needed if topping_up else draw < HOLDOUT_SHARE
            leaves_classes = all(in_training[label] > images for label, images in labels.items())
            if is_chosen and leaves_classes and not held[group[0]] and count + len(group) <= most:
                held[group], count = True, count + len(group)
                in_training.subtract(labels)
                in_validation.update(labels)
    if count < wanted and labelled_count > 2 * ENOUGH_IMAGES:
        frame_count = round(HOLDOUT_SHARE * labelled_count)
        held |= _stretch_of_video(fingerprints, np.flatnonzero(is_free & ~held), frame_count)
    return held


def _stretch_of_video(images: np.ndarray, candidates: np.ndarray, frame_count: int) -> np.ndarray:
    """Where near-copies chain most images together, the frames around one of them.

    Those at the stretch's ends are near-copies of training frames, and are not scored.
    """
    held = np.zeros(len(images), bool)
    if len(candidates):
        frames = images[candidates]
        centre = frames["digest"].argmin()
        held[candidates[nearest(frames[centre, None], frames, frame_count)[1][0]]] = True
    return held & (not are_copies(images[held], images[~held]).all())


def _groups(records: Sequence[Record]) -> list[list[int]]:
    images = fingerprints_of(records)
    _, distinct, inverse = np.unique(images["digest"], return_index=True, return_inverse=True)
    links = distinct[find_near_copies(images[distinct], images[distinct])].tolist()
    links += enumerate(distinct[inverse].tolist())
    first_copy: dict[str, int] = {}
    for index, record in enumerate(records):
        # Roboflow's augmented copies of one photo share the part of their names before ".rf."
        photo, augmented, _ = Path(record["file_name"]).name.partition(".rf.")
        links.append((index, first_copy.setdefault(photo, index) if augmented else index))
    graph = coo_array((np.ones(len(links)), np.transpose(links)), shape=(len(records),) * 2)
    count, labels = connected_components(graph, directed=False)
    groups: list[list[int]] = [[] for _ in range(count)]
    for index, label in enumerate(labels):
        groups[label].append(index)
    return groups


def _draw(digest: np.uint64) -> float:
    """Hashed again, as the least of many digests is small."""
    return int.from_bytes(hashlib.sha256(int(digest).to_bytes(8)).digest()[:4]) / 2**32
