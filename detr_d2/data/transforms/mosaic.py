"""Four labelled pieces as one training image: more objects a step, and smaller ones."""

from typing import Any

import numpy as np
import torch
from detectron2.structures import BitMasks, Boxes, Instances

Quarter = tuple[int, int, int, int]  # left, top, width, height


def quarters(height: int, width: int, across: float, down: float) -> list[Quarter]:
    x, y = round(across * width), round(down * height)
    return [
        (0, 0, x, y),
        (x, 0, width - x, y),
        (0, y, x, height - y),
        (x, y, width - x, height - y),
    ]


def assemble(
    pieces: list[dict[str, Any]], places: list[Quarter], size: tuple[int, int]
) -> dict[str, Any]:
    """A piece may be smaller than its quarter; the rest stays grey."""
    image = torch.full((*size, 3), 114, dtype=torch.uint8).permute(2, 0, 1)
    has_masks = pieces[0]["instances"].has("gt_masks")
    count = sum(len(piece["instances"]) for piece in pieces) if has_masks else 0
    masks = torch.from_numpy(np.zeros((count, *size), bool))  # NumPy's zeros cost nothing unwritten
    parts, first = [], 0
    for piece, (left, top, _, _) in zip(pieces, places, strict=True):
        own = piece["instances"]
        bottom, right = top + own.image_size[0], left + own.image_size[1]
        image[:, top:bottom, left:right] = piece["image"]
        boxes = Boxes(own.gt_boxes.tensor + torch.tensor([left, top, left, top]))
        parts.append(Instances(size, gt_boxes=boxes, gt_classes=own.gt_classes))
        if has_masks:
            masks[first : first + len(own), top:bottom, left:right] = own.gt_masks.tensor
            first += len(own)
    instances = Instances.cat(parts)
    if has_masks:
        instances.gt_masks = BitMasks(masks)
    return pieces[0] | {"image": image, "instances": instances}
