"""The backbone's fine features in and around boxes, on a small grid that follows each box.

Boxes are corners [N, 4] in the input's pixels, and `images` [N] says which image each is in.
A *place* is a coordinate within a box: -0.5 and 0.5 are its sides.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from detectron2.layers import ShapeSpec
from torch import Tensor, nn

WIDTH = 32  # channels; twice as many learn no sooner
_LATERAL_GAIN = 5.0  # a ResNet's features are small


class FeatureMap(NamedTuple):
    """As in a ResNet, the centre of cell i is that of pixel i * stride."""

    cells: Tensor  # [B, C, h, w]
    stride: int
    image_sizes: Tensor  # [B, 2], width and height without padding

    def sample(self, images: Tensor, points: Tensor) -> Tensor:
        """Where the columns points[:, 0] cross the rows points[:, 1]: [N, 2, P] -> [N, C, P, P].

        It is zero outside the image.
        """
        batch, channels, height, width = self.cells.shape
        xs, ys = ((points + (self.stride - 1) / 2) / self.stride).unbind(1)  # in cells
        # The images are stacked into one tall map, so that each may have any number of boxes.
        tall = self.cells.transpose(0, 1).reshape(1, channels, batch * height, width)
        ys = ys.clamp(0.5, height - 0.5) / height + images[:, None]
        values = sample_grid(tall, xs / width, ys / batch)[0]
        inside_x, inside_y = ((points >= 0) & (points < self.image_sizes[images, :, None])).unbind(
            1
        )
        values = values.transpose(0, 1) * (inside_y[:, :, None] & inside_x[:, None])[:, None]
        return values.contiguous(memory_format=torch.channels_last)


def sample_grid(cells: Tensor, xs: Tensor, ys: Tensor) -> Tensor:
    """[B, C, h, w] at normalized columns [N, X] and rows [N, Y] -> [B, C, N, Y, X] in fp32."""
    grid = torch.stack(torch.broadcast_tensors(xs[:, None], ys[:, :, None]), dim=3)
    for_all = (2 * grid - 1).flatten(0, 1).expand(cells.shape[0], -1, -1, -1)
    values = F.grid_sample(cells.float(), for_all, padding_mode="border", align_corners=False)
    return values.unflatten(2, grid.shape[:2])


def to_pixels(boxes: Tensor, places: Tensor) -> Tensor:
    """Places [P] or [N, 2, P] -> x and y [N, 2, P]."""
    starts, ends = boxes[:, :2, None], boxes[:, 2:, None]
    return starts.lerp(ends, places + 0.5)


def box_sides(boxes: Tensor) -> Tensor:
    """Width and height [N, 2], never so small that one cannot divide by them."""
    return (boxes[:, 2:] - boxes[:, :2]).clamp(min=1e-2)


class CropEncoder(nn.Module):
    """`shapes` are the backbone's levels, coarsest first. A crop is `span` times its box."""

    places: Tensor
    positions: Tensor

    def __init__(
        self, shapes: Sequence[ShapeSpec], size: int, span: float, dilations: Sequence[int]
    ) -> None:
        super().__init__()
        self.size, self.span, self.strides = size, span, [shape.stride for shape in shapes]
        self.laterals = nn.ModuleList(nn.Conv2d(shape.channels, WIDTH, 1) for shape in shapes)
        self.position = nn.Conv2d(5, WIDTH, 1)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(WIDTH, WIDTH, 3, padding=dilation, dilation=dilation),
                nn.GroupNorm(4, WIDTH),
                nn.ReLU(),
            )
            for dilation in dilations
        )
        line = (2 * torch.arange(size) + 1) / size - 1
        x, y = torch.meshgrid(line, line, indexing="xy")
        positions = torch.stack([x, y, 2 * x.abs() - 1, 2 * y.abs() - 1, 2 * x.hypot(y) - 1.5])
        self.register_buffer("places", line * span / 2, persistent=False)
        self.register_buffer("positions", positions[None], persistent=False)

    def fuse(self, levels: Sequence[Tensor], image_sizes: Tensor) -> FeatureMap:
        """Sums the levels at the finest stride, once for all boxes."""
        fused = self.laterals[0](levels[0])
        for index in range(1, len(self.strides)):
            finer = self.laterals[index](levels[index])
            ratio = self.strides[index - 1] // self.strides[index]
            fused = finer + _enlarge(fused, ratio)[:, :, : finer.shape[2], : finer.shape[3]]
        return FeatureMap(_LATERAL_GAIN * fused.float(), self.strides[-1], image_sizes)

    def forward(
        self, features: FeatureMap, images: Tensor, boxes: Tensor, hint: Tensor | None = None
    ) -> Tensor:
        """[N, WIDTH, S, S]. `hint` [N, WIDTH] is added to every cell."""
        crops = features.sample(images, to_pixels(boxes, self.places))
        # An outline is where features differ within the crop. What they share would drown it.
        x = F.group_norm(crops - crops.mean((2, 3), keepdim=True), 1)
        x = x + self.position(self.positions)
        if hint is not None:
            x = x + hint[:, :, None, None]
        for block in self.blocks:
            x = x + block(x)
        return x


def _enlarge(cells: Tensor, ratio: int) -> Tensor:
    """Cell i becomes cell i * ratio, and the far sides get some to spare."""
    padded = F.pad(cells, (0, 2, 0, 2), mode="replicate")
    size = [(side - 1) * ratio + 1 for side in padded.shape[2:]]
    return F.interpolate(padded, size, mode="bilinear", align_corners=True)
