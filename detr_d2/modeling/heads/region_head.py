"""Class evidence straight from the backbone's features inside each predicted box.

A decoder trained on COCO keeps little that tells new classes apart, and is slow to learn it. The
backbone's features have it from the start.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detr_d2.modeling.boxes import cell_centres

_SCALE = 0.2  # of the normalised features; it suits the class head's learning rate


class RegionHead(nn.Module):
    """Starts at zero, so that it leaves a loaded detector as it is."""

    def __init__(self, channels: Sequence[int], classes: int) -> None:
        super().__init__()
        self.channels = list(channels)
        self.weight = nn.Parameter(torch.zeros(classes, sum(channels)))

    def forward(self, levels: Sequence[Tensor], boxes: Tensor) -> Tensor:
        """levels [B, C, h, w]; normalized boxes [L, B, Q, 4] -> logits [L, B, Q, K + 1]."""
        evidence = []
        for level, weight in zip(levels, self.weight.split(self.channels, dim=1), strict=True):
            cells = F.layer_norm(level.flatten(2).transpose(1, 2), [weight.shape[1]])
            cell_logits = F.linear(cells, weight * _SCALE).float()  # [B, S, K]
            with torch.autocast(level.device.type, enabled=False):
                evidence.append(_cell_weights(boxes, level) @ cell_logits)
        return F.pad(torch.stack(evidence).sum(0), (0, 1))


def pool_boxes(level: Tensor, boxes: Tensor) -> Tensor:
    """The mean of the cells of [B, C, h, w] in normalized boxes [B, Q, 4]: [B, Q, C] in fp32."""
    with torch.autocast(level.device.type, enabled=False):
        return _cell_weights(boxes, level) @ level.flatten(2).transpose(1, 2).float()


def _cell_weights(boxes: Tensor, level: Tensor) -> Tensor:
    """Each box's share in each cell: [..., 4] -> [..., S]."""
    across, down = (_coverage(boxes, level, axis) for axis in (0, 1))
    return (down[..., :, None] * across[..., None, :]).flatten(-2)


def _coverage(boxes: Tensor, level: Tensor, axis: int) -> Tensor:
    """Each box's share in each column (axis 0) or row of cells."""
    centres, count = cell_centres(level, axis)
    centre, side = (boxes[..., axis::2, None] * count).unbind(-2)
    covered = (side / 2 + 0.5 - (centres - centre).abs()).clamp(0, 1)
    return covered / covered.sum(-1, keepdim=True).clamp(min=1e-6)
