"""DETR's mask head, split into what an image's queries share and what each needs alone."""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detr_d2.modeling.boxes import cell_centres
from detr_d2.modeling.linear import Linear


class MaskContext(NamedTuple):
    attention: Tensor  # [B, Q, heads, h, w]
    shared: Tensor  # [B, D + heads, h, w], the image's share of the first convolution
    laterals: list[Tensor]  # [B, C, h, w] at strides 16, 8 and 4
    boxes: Tensor  # [B, Q, 4], (cx, cy, w, h) normalized by the padded canvas


class MaskHead(nn.Module):
    def __init__(
        self, d_model: int, heads: int, lateral_channels: Sequence[int], box_prior: bool
    ) -> None:
        super().__init__()
        self.d_model, self.heads = d_model, heads
        self.q_proj = Linear(d_model, d_model)
        self.k_proj = Linear(d_model, d_model)
        channels = [d_model + heads] * 2 + [d_model // divisor for divisor in (2, 4, 8, 16)]
        self.convs = nn.ModuleList(
            nn.Conv2d(channels[i], channels[i + 1], 3, padding=1) for i in range(5)
        )
        self.norms = nn.ModuleList(nn.GroupNorm(math.gcd(8, size), size) for size in channels[1:])
        self.adapters = nn.ModuleList(
            nn.Conv2d(source, size, 1)
            for source, size in zip(lateral_channels, channels[2:5], strict=True)
        )
        self.output = nn.Conv2d(channels[-1], 1, 3, padding=1)
        self.priors = nn.ModuleList(nn.Conv2d(2, size, 1) for size in channels[2:5] if box_prior)
        for module in self.modules():
            if isinstance(module, nn.Conv2d | Linear) and module.bias is not None:
                nn.init.kaiming_uniform_(module.weight, a=1)
                nn.init.zeros_(module.bias)
        # Attention weights are about a thousandth of the features beside them. At the usual scale
        # the head overlooks them for thousands of steps, and gives every query the same mask.
        nn.init.normal_(self._first_conv().weight[:, d_model:], std=5.0)

    def context(
        self,
        states: Tensor,
        memory: Tensor,
        projected: Tensor,
        laterals: Sequence[Tensor],
        attn_mask: Tensor | None,
        boxes: Tensor,
    ) -> MaskContext:
        """states [B, Q, D], memory [B, S, D], projected [B, D, h, w], attn_mask [B, 1, 1, S]."""
        batch, _, height, width = projected.shape
        head_dim = self.d_model // self.heads
        queries = self.q_proj(states).reshape(batch, -1, self.heads, head_dim)
        keys = self.k_proj(memory).reshape(batch, -1, self.heads, head_dim)
        scores = torch.einsum("bqnc,bsnc->bqns", queries * head_dim**-0.5, keys).float()
        if attn_mask is not None:
            scores = scores + attn_mask
        # One softmax over heads and cells together: the published weights were trained so.
        attention = scores.flatten(2).softmax(-1).reshape(batch, -1, self.heads, height, width)
        first = self._first_conv()
        shared = F.conv2d(projected, first.weight[:, : self.d_model], first.bias, padding=1)
        adapted = [adapter(level) for adapter, level in zip(self.adapters, laterals, strict=True)]
        return MaskContext(attention, shared, adapted, boxes)

    def forward(self, context: MaskContext, images: Tensor, queries: Tensor) -> Tensor:
        """Mask logits [N, H / 4, W / 4] of the pairs (images[i], queries[i])."""
        maps = context.attention[images, queries].contiguous(memory_format=torch.channels_last)
        own = F.conv2d(maps, self._first_conv().weight[:, self.d_model :], padding=1)
        x = F.relu(self.norms[0](own + _pick(context.shared, images)))
        x = F.relu(self.norms[1](self.convs[1](x)))
        for stage, lateral in enumerate(context.laterals, start=2):
            x = F.interpolate(x, lateral.shape[2:], mode="nearest") + _pick(lateral, images)
            if self.priors:
                box_maps = _box_maps(context.boxes[images, queries], lateral)
                x = x + self.priors[stage - 2](box_maps)
            x = F.relu(self.norms[stage](self.convs[stage](x)))
        return self.output(x)[:, 0].float()

    def _first_conv(self) -> nn.Conv2d:
        return cast(nn.Conv2d, self.convs[0])


def _box_maps(boxes: Tensor, level: Tensor) -> Tensor:
    """[N, 2, h, w]: from 1 inside to -1 outside each box, and the same for the ellipse in it."""

    def distances(axis: int) -> Tensor:
        centres, count = cell_centres(level, axis)
        half_side = (boxes[:, axis + 2, None] * count / 2).clamp(min=0.5)
        return (centres - boxes[:, axis, None] * count).abs() / half_side

    across, down = distances(0)[:, None], distances(1)[:, :, None]
    rectangle, ellipse = torch.maximum(across, down), (across**2 + down**2).sqrt()
    both = torch.stack([rectangle, ellipse], dim=3)
    return (2 - 2 * both).clamp(-1, 1).permute(0, 3, 1, 2)


def _pick(maps: Tensor, images: Tensor) -> Tensor:
    """maps[images], staying channels-last."""
    return maps.permute(0, 2, 3, 1).index_select(0, images).permute(0, 3, 1, 2)
