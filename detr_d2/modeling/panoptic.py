"""From overlapping masks to one segment a pixel."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from detr_d2.device import send
from detr_d2.modeling.mask_upsampling import Size


def merge_masks(
    logits: Tensor,
    labels: Tensor,
    scores: Tensor,
    is_thing: Sequence[bool],
    input_size: Size,
    output_size: Size,
    min_area: int,
) -> tuple[Tensor, list[dict[str, Any]]]:
    """logits [N, h, w], best score first -> Detectron2's `panoptic_seg`. Id 0 is void."""
    classes, mask_scores = labels.tolist(), scores.tolist()
    # Things are a segment each; all stuff of one class joins that class's best mask.
    owners = [i if is_thing[label] else classes.index(label) for i, label in enumerate(classes)]
    segment_of = send(torch.tensor(owners, dtype=torch.long), logits.device)
    alive = torch.ones_like(segment_of, dtype=torch.bool)
    # Pixels are won at the input's size, and only the final ids are enlarged to the photo's.
    rows, row_repeats = _nearest(input_size[0], output_size[0], logits.device)
    columns, column_repeats = _nearest(input_size[1], output_size[1], logits.device)
    pixel_areas = torch.outer(row_repeats, column_repeats).flatten()
    while alive.any():
        enlarged = F.interpolate(logits[None, alive], input_size, mode="bilinear")[0]
        winners = segment_of[alive][enlarged.max(0).indices]
        areas = torch.zeros_like(segment_of).index_add(0, winners.flatten(), pixel_areas)
        tiny = alive & (areas[segment_of] < max(min_area, 1))
        if not tiny.any():
            ids = (winners + 1).int()
            return ids.index_select(1, columns).index_select(0, rows), [
                {
                    "id": index + 1,
                    "category_id": classes[index],
                    "isthing": is_thing[classes[index]],
                    "score": mask_scores[index],
                    "area": area,
                }
                for index, area in enumerate(areas.tolist())
                if area
            ]
        alive &= ~tiny
    return torch.zeros(output_size, dtype=torch.int32, device=logits.device), []


def _nearest(source: int, target: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """For a line of pixels resized to `target`: the source of each, and how often each is taken."""
    line = torch.arange(source, dtype=torch.float32)
    sources = F.interpolate(line[None, None], target, mode="nearest-exact")[0, 0].long()
    return send(sources, device), send(sources.bincount(minlength=source), device)


def semantic_map(ids: Tensor, segments: Sequence[dict[str, Any]], classes: int) -> Tensor:
    """Detectron2's `sem_seg` [K, H, W] on the host, one-hot: its argmax is each pixel's class."""
    on_host = ids.cpu().numpy()
    planes = np.zeros((classes, *on_host.shape), np.uint8)  # absent classes never take up memory
    for segment in segments:
        planes[segment["category_id"]] |= on_host == segment["id"]
    return torch.from_numpy(planes)
