"""The backbone's estimate of the teacher's features, for a box and for its whole image."""

from collections.abc import Sequence
from typing import Self

import torch
import torch.nn.functional as F
from detectron2.modeling import Backbone
from torch import Tensor, nn

from detr_d2.modeling.heads.region_head import pool_boxes

LEVELS = ("res5", "res4")
_INPUT_NORM = 4.0  # at most, of a projection's input; it suits pretraining's learning rate


class RegionProjection(nn.Module):
    """Pretraining learns it, and `backbone.pth` hands it to the detector."""

    def __init__(self, channels: Sequence[int], dim: int) -> None:
        super().__init__()
        self.dim = dim
        self.region, self.context = (nn.Linear(sum(channels), dim) for _ in range(2))

    def forward(self, levels: Sequence[Tensor], boxes: Tensor) -> Tensor:
        """levels [B, C, h, w]; normalized boxes [B, Q, 4] -> region embeddings [B, Q, 2D]."""
        regions, context = pool_levels(levels, boxes)
        with torch.autocast(boxes.device.type, enabled=False):
            regions, context = self.region(regions), self.context(context)
        return torch.cat([regions, context.expand_as(regions)], dim=2)


class FrozenBranch(RegionProjection):
    """The projection with a ResNet of its own, both as pretraining left them.

    Fine-tuning on few labels wears the teacher's features off the detector's backbone, and
    freezing that one would cost the boxes more.
    """

    def __init__(self, resnet: Backbone, dim: int) -> None:
        super().__init__([resnet.output_shape()[name].channels for name in LEVELS], dim)
        self.resnet = resnet
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def embed(self, pixels: Tensor, boxes: Tensor) -> Tensor:
        """Normalised pixels [B, 3, H, W]; normalized boxes [B, Q, 4] -> embeddings [B, Q, 2D]."""
        features = self.resnet(pixels)
        return self([features[name] for name in LEVELS], boxes)


def pool_levels(levels: Sequence[Tensor], boxes: Tensor) -> tuple[Tensor, Tensor]:
    """The mean of the normalised cells in each box [B, Q, C], and in the image [B, 1, C]."""
    scale = _INPUT_NORM / sum(level.shape[1] for level in levels) ** 0.5
    regions, context = [], []
    for level in levels:
        cells = F.layer_norm(level.permute(0, 2, 3, 1), level.shape[1:2]).float()
        regions.append(pool_boxes(cells.permute(0, 3, 1, 2), boxes))
        context.append(cells.mean((1, 2))[:, None])
    return scale * torch.cat(regions, dim=2), scale * torch.cat(context, dim=2)
