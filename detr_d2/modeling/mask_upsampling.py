"""Low-resolution masks [N, h, w], enlarged bilinearly to a photo's size (H, W) and thresholded.

RLE runs down the columns, and down a column the enlargement is linear between two source rows. So
the ends of the runs can be solved for in O(W * h), without ever computing the H * W pixels.
"""

import numpy as np
import torch
import torch.nn.functional as F
from pycocotools import mask as coco_mask
from torch import Tensor

from detr_d2.data.masks import Rle
from detr_d2.modeling.rle_masks import RleMasks

Size = tuple[int, int]

# Pixels that masks are computed or enlarged to at once. Small chunks stay in a CPU's cache.
_CHUNK_PIXELS = {"cpu": 2**22, "cuda": 2**26}


def masks_per_chunk(size: Size, device: torch.device) -> int:
    return max(1, _CHUNK_PIXELS[device.type] // (size[0] * size[1]))


def upsample_dense(logits: Tensor, size: Size, threshold: float) -> Tensor:
    """Where the probability is above `threshold`: bool [N, H, W]."""
    masks = torch.empty(len(logits), *size, dtype=torch.bool, device=logits.device)
    chunk = masks_per_chunk(size, logits.device)
    for start in range(0, len(logits), chunk):
        enlarged = F.interpolate(logits[start : start + chunk, None], size, mode="bilinear")
        torch.gt(enlarged[:, 0], _logit(threshold), out=masks[start : start + chunk])
    return masks


def upsample_rle(logits: Tensor, size: Size, threshold: float) -> RleMasks:
    """The masks of `upsample_dense`."""
    height, width = size
    rows = _source_positions(height, 0, height, logits.shape[1])
    columns = _source_positions(width, 0, width, logits.shape[2])
    level = _logit(threshold)
    return RleMasks(_solve_rle(mask, rows, columns, level) for mask in _on_host(logits))


def paste_rle(probabilities: Tensor, boxes: Tensor, size: Size, threshold: float) -> RleMasks:
    """The masks of Detectron2's `paste_masks_in_image`: each covers only its box [N, 4]."""
    _, mask_height, mask_width = probabilities.shape
    bordered = _on_host(F.pad(probabilities, (1, 1, 1, 1)))  # they fade to zero outside the box
    rles = []
    for mask, (x0, y0, x1, y1) in zip(bordered, boxes.tolist(), strict=True):
        rows = 1 + _source_positions(size[0], y0, y1, mask_height)
        columns = 1 + _source_positions(size[1], x0, x1, mask_width)
        rles.append(_solve_rle(mask, rows, columns, threshold))
    return RleMasks(rles)


def _logit(probability: float) -> float:
    return float(torch.tensor(probability, dtype=torch.float32).logit())


def _on_host(masks: Tensor) -> np.ndarray:
    return masks.detach().float().cpu().numpy()


def _source_positions(pixels: int, start: float, end: float, cells: int) -> np.ndarray:
    """Each pixel's centre, in a line of `cells` that spans from pixel `start` to pixel `end`."""
    return (np.arange(pixels) + 0.5 - start) * cells / (end - start) - 0.5


def _solve_rle(source: np.ndarray, rows: np.ndarray, columns: np.ndarray, level: float) -> Rle:
    """Where `source` [h, w], sampled at rising positions rows [H] and columns [W], is above
    `level`. Positions beyond the source take the value of its edge."""
    height, width = len(rows), len(columns)
    last_row, last_column = source.shape[0] - 1, source.shape[1] - 1
    rows, columns = rows.clip(0, last_row), columns.clip(0, last_column)

    left = columns.astype(int)
    right = np.minimum(left + 1, last_column)
    is_reached = (source > level).any(0)
    xs = np.flatnonzero(is_reached[left] | is_reached[right])  # the other columns are empty
    left_values, right_values = source.T[left[xs]], source.T[right[xs]]  # [len(xs), h]
    right_weights = (columns - left)[xs, None].astype(np.float32)
    profiles = left_values + right_weights * (right_values - left_values)
    inside = profiles > level

    profile, row = np.nonzero(inside[:, :-1] != inside[:, 1:])
    upper, lower = profiles[profile, row].astype(float), profiles[profile, row + 1]
    crossings = row + (level - upper) / (lower - upper)
    # A pixel right on a crossing is outside the mask, whichever way the profile runs.
    crossings = np.where(lower > upper, np.nextafter(crossings, np.inf), crossings)

    # Places where the mask switches on or off, counted down one column after the other.
    at_top, at_bottom = xs[inside[:, 0]] * height, (xs[inside[:, -1]] + 1) * height
    between = xs[profile] * height + np.searchsorted(rows, crossings)
    places, switches = np.unique(np.concatenate([at_top, between, at_bottom]), return_counts=True)
    run_ends = places[(switches % 2 == 1) & (places < height * width)]  # two switches cancel
    runs = np.diff(run_ends, prepend=0, append=height * width)
    rle = coco_mask.frPyObjects({"size": [height, width], "counts": runs}, height, width)
    return {"size": [height, width], "counts": rle["counts"].decode()}
