"""Knowing an image by its content, under any name, size, encoding, flip or quarter turn.

A thumbnail proposes candidates, and the correlation of fine detail confirms them. A known image
is compared only by the fields that a checkpoint stores, so its files are never needed.
"""

import hashlib
from collections.abc import Iterable

import numpy as np
import torch
from numpy.lib.recfunctions import require_fields

from detr_d2.data import image_features as features
from detr_d2.data.image_features import (
    CHROMA_SIDE,
    GRID_SIDE,
    MAP_SIDE,
    ORIENTATION_COUNT,
    SKETCH_SIZE,
)

# `digest` is of the file's bytes. `layout` is the mean normalized centre and side of the image's
# boxes, or zeros. `image_features` describes the other fields.
COARSE_FIELDS = np.dtype([("digest", "<u8"), ("sketch", "<f2", SKETCH_SIZE), ("layout", "<f2", 3)])
# Optional in checkpoints. Where they are missing they are zeros, so `has_detail` is False.
DETAIL_FIELDS = np.dtype(
    [
        ("has_detail", "?"),
        ("is_labelled", "?"),
        ("spectrum", "i1", SKETCH_SIZE),
        ("chroma", "i1", (CHROMA_SIDE, CHROMA_SIDE, 2)),
        ("detail_samples", "u1", GRID_SIDE**2 // 4),
        ("box_cells", "u1", GRID_SIDE**2 // 8),
    ]
)
STORED_FINGERPRINT = np.dtype(COARSE_FIELDS.descr + DETAIL_FIELDS.descr)
FINGERPRINT = np.dtype(
    [
        *STORED_FINGERPRINT.descr,
        ("oriented_sketches", "<f2", (ORIENTATION_COUNT, SKETCH_SIZE)),
        ("detail_map", "u1", MAP_SIDE**2 // 4),
    ]
)
NO_IMAGES = np.empty(0, STORED_FINGERPRINT)
# Between sketches of unrelated photos the distance is about 1. Resizing and encoding move one by up
# to 0.13.
COPY_DISTANCE = 0.15
_SPECTRUM_SCALE, _CHROMA_SCALE = 160, 127  # fit their values into int8
_MAX_CHROMA_DISTANCE = 0.12
_CANDIDATE_COUNT, _CANDIDATE_DISTANCE = 16, 0.35  # between spectra
_MIN_CORRELATION = 0.65  # unrelated photos reach about 0.3, and most copies 0.9
_MIN_OBJECT_SAMPLES = 12  # fewer inside the boxes cannot tell two objects apart
_MIN_BOX_DICE = 0.5


def compute_file_digest(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def fingerprint(content: bytes, pixels: np.ndarray) -> bytes:
    """Of a file's bytes and its upright pixels, uint8 [H, W, 3] at any size."""
    thumbnail, sketches = features.make_thumbnail(pixels), features.compute_sketches(pixels)
    detail_map = features.compute_detail_map(thumbnail)
    spectrum = features.compute_spectrum(thumbnail) * _SPECTRUM_SCALE
    result = np.zeros((), FINGERPRINT)
    result["digest"] = compute_file_digest(content)
    result["sketch"], result["oriented_sketches"] = sketches[0], sketches
    result["has_detail"] = True
    result["spectrum"] = spectrum.round().clip(-127, 127)
    result["chroma"] = (features.compute_chroma(thumbnail) * _CHROMA_SCALE).round()
    result["detail_map"] = features.pack_ternary(detail_map)
    result["detail_samples"] = features.pack_ternary(features.sample_detail(detail_map))
    return result.tobytes()


def with_layout(image: bytes, boxes: np.ndarray) -> bytes:
    """boxes [N, 4] are normalized corners."""
    labelled = stacked([image]).copy()
    labelled["is_labelled"] = True
    if len(boxes):
        x0, y0, x1, y1 = boxes.mean(0)
        labelled["layout"] = (x0 + x1) / 2, (y0 + y1) / 2, (x1 - x0 + y1 - y0) / 2
        labelled["box_cells"] = np.packbits(features.rasterize_boxes(boxes))
    return labelled.tobytes()


def stacked(fingerprints: Iterable[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(fingerprints), FINGERPRINT)


def union(*sets: np.ndarray) -> np.ndarray:
    """The stored fields of each file once: from the first set that has its detail, if any has."""
    joined = np.concatenate([NO_IMAGES, *(require_fields(s, STORED_FINGERPRINT) for s in sets)])
    joined = joined[np.argsort(~joined["has_detail"], kind="stable")]
    return joined[np.unique(joined["digest"], return_index=True)[1]]


def nearest(
    images: np.ndarray, known: np.ndarray, count: int, field: str = "sketch"
) -> tuple[np.ndarray, np.ndarray]:
    """Distances and indices [images, count] of the known pictures that are most like each."""
    queries, keys = (torch.from_numpy(s[field].astype(np.float32)) for s in (images, known))
    key_norms, count = keys.square().sum(1), min(count, len(keys))
    block_size = max(1, min(len(queries), 2**22 // len(keys)))
    # One buffer for all blocks: with an allocation for each, the heap grows by gigabytes.
    buffer = torch.empty(block_size, len(keys))
    offsets = torch.empty(len(queries), count)
    indices = torch.empty(len(queries), count, dtype=torch.long)
    for start in range(0, len(queries), block_size):
        rows = slice(start, start + block_size)
        block = queries[rows]
        # Squared distances less the query's own norm rank alike, at half the cost of `torch.cdist`.
        scores = torch.addmm(key_norms, block, keys.T, alpha=-2, out=buffer[: len(block)])
        offsets[rows], indices[rows] = scores.topk(count, largest=False)
    distances = (offsets + queries.square().sum(1, keepdim=True)).clamp(min=0).sqrt()
    return distances.numpy(), indices.numpy()


def are_copies(images: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Whether each image is a copy or a near-copy of a known one: [images]."""
    known = union(known)
    is_copy = np.isin(images["digest"], known["digest"])
    remaining = np.flatnonzero(~is_copy)
    is_copy[remaining[find_near_copies(images[remaining], known[known["has_detail"]])[:, 0]]] = True
    return is_copy | _match_sketches(images, known[~known["has_detail"]])


def find_near_copies(
    images: np.ndarray, known: np.ndarray, *, any_objects: bool = False
) -> np.ndarray:
    """Index pairs [P, 2] of an image and another file with the same detail and the same objects.

    Detail alone would not do, as all photos of a fixed camera share most of it. Where the boxes
    differ or are unknown, the two must be much nearer to each other than to further candidates.
    With `any_objects`, the detail does decide alone, which finds the frames of one scene.
    """
    pairs: list[tuple[int, int]] = []
    if len(images) and len(known):
        distances, indices = nearest(images, known, _CANDIDATE_COUNT, "spectrum")
        is_candidate = distances < _CANDIDATE_DISTANCE * _SPECTRUM_SCALE
        is_candidate &= known["digest"][indices] != images["digest"][:, None]
        for row in np.flatnonzero(is_candidate.any(1)).tolist():
            candidates = indices[row, is_candidate[row]]
            is_confirmed = _confirm_candidates(images[row], known[candidates], any_objects)
            pairs += [(row, index) for index in candidates[is_confirmed].tolist()]
    return np.array(pairs, int).reshape(-1, 2)


def twins(images: np.ndarray) -> np.ndarray:
    """Index pairs [P, 2] of one picture in two files, in any orientation. They have no labels."""
    pairs, counts = np.unique(np.sort(find_near_copies(images, images)), axis=0, return_counts=True)
    return pairs[counts == 2]


def _confirm_candidates(image: np.void, candidates: np.ndarray, any_objects: bool) -> np.ndarray:
    """Which candidates are near-copies of the image: [candidates]."""
    detail_map = features.unpack_ternary(image["detail_map"]).reshape(MAP_SIDE, MAP_SIDE)
    samples = features.unpack_ternary(candidates["detail_samples"])
    alignment = features.align_detail(detail_map, samples)
    has_same_detail = alignment.correlations > _MIN_CORRELATION
    if has_same_detail.any():
        has_same_detail &= _match_chroma(image, candidates)
    if any_objects or not has_same_detail.any():
        return has_same_detail
    has_same_objects = _match_objects(image, candidates, alignment)
    has_same_thumbnail = _match_thumbnails(image, candidates, alignment)
    return has_same_detail & (has_same_objects | has_same_thumbnail)


def _match_chroma(image: np.void, candidates: np.ndarray) -> np.ndarray:
    """Whether the colours agree in some orientation, as detail is grey: [candidates]."""
    oriented = features.get_orientations(image["chroma"] / _CHROMA_SCALE)
    differences = oriented - candidates["chroma"][:, None] / _CHROMA_SCALE  # [K, 8, S, S, 2]
    return np.square(differences).sum((2, 3, 4)).min(1) < _MAX_CHROMA_DISTANCE**2


def _match_objects(
    image: np.void, candidates: np.ndarray, alignment: features.Alignment
) -> np.ndarray:
    """Whether the boxes cover the same cells, with the same detail in them: [candidates]."""
    cells = np.unpackbits(image["box_cells"]).astype(bool)  # [cells]
    other_cells = np.unpackbits(candidates["box_cells"], axis=1).astype(bool)  # [K, cells]
    other_cells = np.take_along_axis(
        other_cells, features.ORIENTED_CELLS[alignment.orientations], axis=1
    )
    shared = cells & other_cells
    has_same_boxes = 2 * shared.sum(1) >= _MIN_BOX_DICE * (cells.sum() + other_cells.sum(1))

    samples, other_samples = alignment.samples * shared, alignment.other_samples * shared
    norms = np.linalg.norm(samples, axis=1) * np.linalg.norm(other_samples, axis=1)
    has_same_detail = (samples * other_samples).sum(1) > _MIN_CORRELATION * norms
    is_too_small = np.count_nonzero(other_samples, axis=1) < _MIN_OBJECT_SAMPLES
    are_labelled = image["is_labelled"] & candidates["is_labelled"]
    return are_labelled & has_same_boxes & (has_same_detail | is_too_small)


def _match_thumbnails(
    image: np.void, candidates: np.ndarray, alignment: features.Alignment
) -> np.ndarray:
    """Whether each thumbnail equals the image's, more than a fixed camera's do: [candidates]."""
    differences = image["oriented_sketches"].astype(np.float32) - candidates["sketch"][:, None]
    distances = np.linalg.norm(differences, axis=2).min(1)
    limits = np.full(len(candidates), COPY_DISTANCE)
    orientations = np.where(alignment.correlations > _MIN_CORRELATION, alignment.orientations, -1)
    for orientation in set(orientations.tolist()) - {-1}:
        # A fixed camera's photos have the same detail in one orientation, unlike flipped copies.
        is_same_view = orientations == orientation
        if is_same_view.sum() > 2:
            limits[is_same_view] = min(COPY_DISTANCE, np.sort(distances[is_same_view])[2] / 2)
    return distances < limits


def _match_sketches(images: np.ndarray, known: np.ndarray) -> np.ndarray:
    """`are_copies` for stored fingerprints without detail: by the upright thumbnail alone."""
    if not len(images) or not len(known):
        return np.zeros(len(images), bool)
    limit = COPY_DISTANCE
    if len(known) > 2:
        # A fixed camera's photos are all alike, so there a copy must be much nearer than they are.
        spacing = np.median(nearest(known[:1024], known, 2)[0][:, 1])
        limit = min(limit, float(spacing) / 2)
    distances, indices = nearest(images, known, _CANDIDATE_COUNT)
    # Video frames are all alike too. There, the same boxes show a copy.
    layouts = images["layout"][:, None].astype(np.float32)  # [images, 1, 3]
    has_same_boxes = np.abs(known["layout"][indices] - layouts).max(2) < layouts[..., 2] / 4
    is_alike = (distances < np.where(has_same_boxes, COPY_DISTANCE, limit)).any(1)
    return is_alike & images["sketch"].any(1)  # all blank pictures have one sketch
