"""The features by which two images are compared, under flips, quarter turns and small shifts.

An orientation is one of the 8 flips and quarter turns, as an index into `get_orientations`.
Checkpoints store these features, so a change to any constant here needs a new field there.
"""

import hashlib
from typing import NamedTuple

import cv2
import numpy as np
from scipy.fft import dct

SKETCH_SIZE = 32
GRID_SIDE, MAP_SIDE = 16, 32
CHROMA_SIDE = 4
ORIENTATION_COUNT = 8
_FREQUENCY_COUNT = 8  # on each axis of the spectrum
_NOISE_LEVEL = 0.3  # grey levels of the band-pass image; less contrast is not amplified
_DEAD_ZONE = 0.35  # of the local contrast; smaller values are quantized to 0
_GRID_STEP = 1.8  # in pixels of the detail map, which leaves a margin for shifts
_SHIFTS = (-1.0, -0.5, 0.0, 0.5, 1.0)  # in pixels of the detail map, so up to 3% of a side


class Alignment(NamedTuple):
    """Of one image with each of K others, at the best shift and orientation."""

    correlations: np.ndarray  # [K], from -1 to 1
    orientations: np.ndarray  # [K], to apply to the other image
    samples: np.ndarray  # [K, cells], of the image at that shift
    other_samples: np.ndarray  # [K, cells], of the other image in that orientation


def _make_projection(seed: bytes, input_size: int) -> np.ndarray:
    """Random signs [input_size, SKETCH_SIZE], from a hash that no library version can change."""
    bits = hashlib.shake_128(seed).digest(input_size * SKETCH_SIZE // 8)
    return np.unpackbits(np.frombuffer(bits, np.uint8)).reshape(-1, SKETCH_SIZE) * np.float32(2) - 1


def _make_sampler(shift: float) -> np.ndarray:
    """Linear interpolation weights [GRID_SIDE, MAP_SIDE], for a grid that is shifted by `shift`."""
    centre = (MAP_SIDE - 1) / 2
    positions = centre + shift + _GRID_STEP * (np.arange(GRID_SIDE) - (GRID_SIDE - 1) / 2)
    return np.maximum(0, 1 - np.abs(positions[:, None] - np.arange(MAP_SIDE))).astype(np.float32)


def _make_blur(sigma: float) -> np.ndarray:
    """A Gaussian blur along one axis as a matrix, which is faster than OpenCV at this size."""
    return cv2.GaussianBlur(np.eye(MAP_SIDE, dtype=np.float32), (1, 9), 0, sigmaY=sigma)


def get_orientations(grid: np.ndarray) -> np.ndarray:
    """[8, S, S, ...] from [S, S, ...]. The first is the grid itself."""
    steps = ((1, 1), (-1, 1), (1, -1), (-1, -1))
    return np.stack([g[::y, ::x] for g in (grid, grid.swapaxes(0, 1)) for y, x in steps])


_SKETCH_PROJECTION = _make_projection(b"detr-d2 sketch", GRID_SIDE**2 * 3)
_SPECTRUM_PROJECTION = _make_projection(b"detr-d2 spectrum", _FREQUENCY_COUNT**2 * 3)
_WIDE_BLUR = _make_blur(1.5)
# It replaces the outermost pixels with their neighbours first, as shifting fills the border.
_NARROW_BLUR = (
    _make_blur(0.6) @ np.eye(MAP_SIDE, dtype=np.float32)[np.arange(MAP_SIDE).clip(1, MAP_SIDE - 2)]
)
_CENTRING = np.eye(MAP_SIDE, dtype=np.float32) - 1 / MAP_SIDE  # subtracts the mean along one axis
_SAMPLER = _make_sampler(0)
_SHIFTED_SAMPLERS = np.concatenate([_make_sampler(shift) for shift in _SHIFTS])
_DCT_BASIS = dct(np.eye(MAP_SIDE - 4, dtype=np.float32), axis=0, norm="ortho")[:_FREQUENCY_COUNT]
_CHROMA_AXES = np.array([[1, -1, 0], [1, 1, -2]]).T / np.sqrt([2, 6])  # orthonormal, and to grey
_CELL_EDGES = 0.5 + (np.arange(GRID_SIDE + 1) - GRID_SIDE / 2) * _GRID_STEP / MAP_SIDE
_CELL_EDGES[[0, -1]] = 0, 1  # the outermost cells include the margin
_LOWER_TRIANGLE = np.tri(_FREQUENCY_COUNT, dtype=bool)
# [8, cells]: indexing a flat grid with a row puts it into that orientation.
ORIENTED_CELLS = get_orientations(np.arange(GRID_SIDE**2).reshape(GRID_SIDE, -1)).reshape(8, -1)


def compute_sketches(pixels: np.ndarray) -> np.ndarray:
    """Random projections [8, SKETCH_SIZE] of a 16x16 thumbnail, in each orientation."""
    size = (GRID_SIDE, GRID_SIDE)
    thumbnail = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA).astype(np.float32)
    unit = _normalize((thumbnail - thumbnail.mean()).ravel()).reshape(-1, 3)  # [cells, 3]
    oriented = unit.take(ORIENTED_CELLS, axis=0).reshape(ORIENTATION_COUNT, -1)
    return oriented @ _SKETCH_PROJECTION / SKETCH_SIZE**0.5


def make_thumbnail(pixels: np.ndarray) -> np.ndarray:
    """float32 [MAP_SIDE, MAP_SIDE, 3], with the fractions of a grey level that averaging gives."""
    if max(pixels.shape) > 1024:  # a large image in floats would be costly
        pixels = cv2.resize(pixels, (8 * MAP_SIDE,) * 2, interpolation=cv2.INTER_AREA)
    return cv2.resize(pixels.astype(np.float32), (MAP_SIDE,) * 2, interpolation=cv2.INTER_AREA)


def compute_spectrum(thumbnail: np.ndarray) -> np.ndarray:
    """A projection [SKETCH_SIZE] of low-frequency DCT magnitudes, equal in every orientation.

    So one neighbour search covers all eight. The border is left out, as shifting fills it.
    """
    inner = thumbnail[2:-2, 2:-2].transpose(2, 0, 1).copy()  # [3, H, W]
    magnitudes = np.abs(_filter(inner - inner.mean(), _DCT_BASIS))  # a flip changes only signs
    transposed = magnitudes.swapaxes(1, 2)
    larger, smaller = np.maximum(magnitudes, transposed), np.minimum(magnitudes, transposed)
    invariant = np.where(_LOWER_TRIANGLE, larger, smaller).ravel()
    return _normalize(invariant) @ _SPECTRUM_PROJECTION / SKETCH_SIZE**0.5


def compute_chroma(thumbnail: np.ndarray) -> np.ndarray:
    """Mean colours [CHROMA_SIDE, CHROMA_SIDE, 2] relative to the contrast, from -1 to 1."""
    inner = thumbnail[2:-2, 2:-2].copy()
    cells = cv2.resize(inner, (CHROMA_SIDE,) * 2, interpolation=cv2.INTER_AREA)
    return cells @ _CHROMA_AXES / (max(float(inner.std()), 1) * cells.size**0.5)


def compute_detail_map(thumbnail: np.ndarray) -> np.ndarray:
    """Ternary [MAP_SIDE, MAP_SIDE]: whether each pixel is lighter or darker than its surroundings.

    Lighting is filtered out, and so are stripes along an axis, which unrelated images share.
    """
    smooth = _filter(cv2.cvtColor(thumbnail, cv2.COLOR_RGB2GRAY), _NARROW_BLUR)
    band = _filter(smooth - _filter(smooth, _WIDE_BLUR), _CENTRING)
    return _quantize(band / np.sqrt(_filter(band**2, _WIDE_BLUR) + _NOISE_LEVEL**2))


def sample_detail(detail_map: np.ndarray) -> np.ndarray:
    """Ternary [GRID_SIDE, GRID_SIDE]: the part of a detail map that checkpoints store."""
    return _quantize(_filter(detail_map, _SAMPLER))


def align_detail(detail_map: np.ndarray, other_samples: np.ndarray) -> Alignment:
    """Compares a detail map [MAP_SIDE, MAP_SIDE] with the samples [K, cells] of K other images."""
    shift_count, other_count = len(_SHIFTS), len(other_samples)
    shifted = _filter(detail_map, _SHIFTED_SAMPLERS)
    shifted = shifted.reshape(shift_count, GRID_SIDE, shift_count, GRID_SIDE).swapaxes(1, 2)
    shifted = _normalize(shifted.reshape(shift_count**2, -1))  # [shifts, cells]
    oriented = _normalize(other_samples).take(ORIENTED_CELLS, axis=1)  # [K, 8, cells]
    correlations = (oriented.reshape(-1, GRID_SIDE**2) @ shifted.T).reshape(other_count, -1)
    orientations, shifts = np.divmod(correlations.argmax(1), len(shifted))
    best_oriented = oriented[np.arange(other_count), orientations]
    return Alignment(correlations.max(1), orientations, shifted[shifts], best_oriented)


def rasterize_boxes(boxes: np.ndarray) -> np.ndarray:
    """The grid cells [GRID_SIDE, GRID_SIDE] that any of the normalized corners [N, 4] overlap."""
    overlaps = (boxes[:, :2, None] < _CELL_EDGES[1:]) & (boxes[:, 2:, None] > _CELL_EDGES[:-1])
    return overlaps[:, 1].T @ overlaps[:, 0]


def pack_ternary(values: np.ndarray) -> np.ndarray:
    """uint8 [values.size / 4]: a bit plane of the positive values, then one of the negative."""
    return np.packbits([values > 0, values < 0])


def unpack_ternary(packed: np.ndarray) -> np.ndarray:
    """float32 [..., 4 * bytes] from [..., bytes]."""
    bits = np.unpackbits(packed, axis=-1).astype(np.float32)
    size = bits.shape[-1] // 2
    return bits[..., :size] - bits[..., size:]


def _filter(image: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Applies a linear filter [S', S] along both axes of an image [..., S, S]."""
    return matrix @ image @ matrix.T


def _quantize(values: np.ndarray) -> np.ndarray:
    return np.sign(values) * (np.abs(values) > _DEAD_ZONE)


def _normalize(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.sqrt(np.square(vectors).sum(-1, keepdims=True)), 1e-12)
