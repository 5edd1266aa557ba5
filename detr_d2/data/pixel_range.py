"""From more than 8 bits to 8: which values are black and white (INPUT.PIXEL_RANGE).

`values` are [H, W] or [H, W, 3], of any integer or float type.
"""

import math
from collections.abc import Sequence

import cv2
import numpy as np

Levels = tuple[float, float]  # darkest, brightest

_SAMPLED_PIXELS = 4_000_000
_NO_DATA = (0, 65535, 32767, -32767, -32768, -999, -9999, -99999)  # as sensors and maps write it
_HUGE = 2e9  # the ends of the 32-bit types, and beyond
_ROWS_AT_ONCE = 256


def is_full_scale(pixel_range: Sequence[float]) -> bool:
    """(0, 0) stands for the type's whole range, as checkpoints of format 1 were trained."""
    return tuple(pixel_range) == (0, 0)


def measure_levels(values: np.ndarray) -> Levels:
    """The range of an image's content, without hot pixels, NaN and no-data values."""
    stride = math.ceil(math.sqrt(values.shape[0] * values.shape[1] / _SAMPLED_PIXELS))
    sample = np.nan_to_num(_as_float32(values[::stride, ::stride]), nan=-np.inf)
    # A median removes hot pixels. A percentile would remove small objects with them.
    low, high = _content_range(cv2.medianBlur(sample, 3))
    return (low, high) if low < high else _content_range(sample)


def common_pixel_range(levels: Sequence[Levels]) -> tuple[float, ...]:
    """INPUT.PIXEL_RANGE for images with these levels. It covers all but far outliers."""
    varied = [(low, high) for low, high in levels if low < high]
    if not varied:
        return ()
    lows, highs = np.array(varied).T
    usual_low = np.quantile(lows, 0.25, method="lower")
    usual_high = np.quantile(highs, 0.75, method="higher")
    reach = 3 * (usual_high - usual_low)
    black, white = lows[lows >= usual_low - reach].min(), highs[highs <= usual_high + reach].max()
    return float(black), float(white)


def to_8_bits(values: np.ndarray, pixel_range: Sequence[float]) -> np.ndarray:
    """Without a `pixel_range`, the image is stretched between its own levels. NaN is black."""
    black, white = pixel_range if len(pixel_range) else measure_levels(values)
    if black == white:
        black, white = 0, _full_scale_white(values)
    result = np.empty(values.shape, np.uint8)
    for top in range(0, len(values), _ROWS_AT_ONCE):  # a float copy of it all would be gigabytes
        rows = slice(top, top + _ROWS_AT_ONCE)
        visible = np.nan_to_num(_as_float32(values[rows]), nan=black).clip(black, white)
        result[rows] = ((visible - black) * (255 / (white - black))).round()
    return result


def _content_range(sample: np.ndarray) -> Levels:
    finite = sample[np.abs(sample) < _HUGE]
    if not finite.size:
        return 0.0, 0.0
    is_suspect = np.isin(finite, _NO_DATA)
    content = finite[~is_suspect]
    if content.size and (span := np.ptp(content)):
        # 0 is an honest black next to dark pixels, and a filler when it is far from all of them.
        finite = finite[(finite >= content.min() - span) & (finite <= content.max() + span)]
    return float(finite.min()), float(finite.max())


def _full_scale_white(values: np.ndarray) -> float:
    if values.dtype.kind != "f":
        return 65535
    peak = float(np.nan_to_num(_as_float32(values)).max())
    return 1 if peak <= 1 else max(255, peak)


def _as_float32(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):  # float64's no-data value becomes an infinity
        return np.ascontiguousarray(values, dtype=np.float32)
