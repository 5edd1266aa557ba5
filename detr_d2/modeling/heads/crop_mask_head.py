"""A mask head that works inside each query's box, and is trained on points sampled there.

A mask's logits are the sum of two terms. A coarse one is drawn on the box's crop, and says which
shape is meant. A fine one weighs the features of each point by a kernel that the crop gives, so
that large objects and stuff get edges at the features' own resolution.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from detectron2.layers import ShapeSpec
from detectron2.structures import Instances
from torch import Tensor, nn

from detr_d2.device import send
from detr_d2.modeling.batch import Sample, StepTotals, bitmasks
from detr_d2.modeling.boxes import cell_centres
from detr_d2.modeling.criterion import focal_and_dice
from detr_d2.modeling.heads.crop_encoder import (
    WIDTH,
    CropEncoder,
    FeatureMap,
    box_sides,
    sample_grid,
    to_pixels,
)
from detr_d2.modeling.jitter import COPIES, image_rng, jitter_boxes

_JITTER = 0.06
_POINTS = 28  # along each side of a crop, in training
_DETAIL = 8  # channels of the fine term
_FALL = 100.0  # of the logits outside the crop, for each length of the box


class CropMaskContext(NamedTuple):
    features: FeatureMap
    detail: FeatureMap
    states: Tensor  # [B, Q, D]
    boxes: Tensor  # [B, Q, 4], corners in pixels
    canvas: Tensor  # [2], width and height with padding


class CropMaskHead(nn.Module):
    def __init__(self, d_model: int, shapes: Sequence[ShapeSpec]) -> None:
        super().__init__()
        self.encoder = CropEncoder(shapes, size=16, span=1.3, dilations=(1, 2, 1))
        self.query = nn.Linear(d_model, WIDTH)  # tells apart objects that share a box
        self.coarse = nn.Conv2d(WIDTH, 1, 1)
        self.kernel = nn.Linear(WIDTH, _DETAIL)
        self.detail = nn.Conv2d(WIDTH, _DETAIL, 3, padding=1)
        for parameter in (*self.query.parameters(), *self.kernel.parameters()):
            nn.init.zeros_(parameter)

    def context(
        self,
        states: Tensor,
        levels: Sequence[Tensor],
        boxes: Tensor,
        image_sizes: Tensor,
        canvas: Tensor,
    ) -> CropMaskContext:
        features = self.encoder.fuse(levels, image_sizes)
        detail = features._replace(cells=self.detail(features.cells).float())
        return CropMaskContext(features, detail, states, boxes, canvas)

    def forward(self, context: CropMaskContext, images: Tensor, queries: Tensor) -> Tensor:
        """Mask logits [N, H / 4, W / 4] of the pairs (images[i], queries[i])."""
        cells, stride, _ = context.detail
        lines, sources = [], []  # the centres of the output's columns, then of its rows
        for axis in (0, 1):
            centres, count = cell_centres(cells, axis)
            lines.append(centres[None] * context.canvas[axis] / count)
            sources.append(((lines[-1] - 0.5) / stride + 0.5) / count)
        detail = sample_grid(cells, *sources)[:, :, 0].index_select(0, images)
        boxes = context.boxes[images, queries]
        return self._logits(context, images, queries, boxes, lines, detail)

    def losses(
        self,
        context: CropMaskContext,
        queries: Tensor,
        samples: Sequence[Sample],
        totals: StepTotals,
    ) -> tuple[Tensor, Tensor]:
        """Focal and dice loss. `queries` are the matches of all the samples' instances."""
        copies = jitter_boxes(samples, _JITTER)
        labelled = [sample["instances"] for sample in samples]
        # One point at random in each column and row of a grid over the crop.
        offsets = [image_rng(one).random((COPIES, 2, _POINTS), "float32") for one in labelled]
        steps = torch.arange(_POINTS) + torch.cat(list(map(torch.from_numpy, offsets)))
        points = to_pixels(copies.boxes, (steps / _POINTS - 0.5) * self.encoder.span)
        per_image = zip(labelled, copies.objects.split(COPIES), points.split(COPIES), strict=True)
        targets = torch.cat([_read_masks(*image) for image in per_image])

        counts = torch.tensor([len(one) for one in labelled])
        has_masks = torch.tensor([one.has("gt_masks") for one in labelled])
        matches = (counts.cumsum(0) - counts)[copies.images] + copies.objects
        weights = copies.weights * has_masks[copies.images]
        images, matches, boxes, points, targets, weights = (
            send(one, queries.device)
            for one in (copies.images, matches, copies.boxes, points, targets, weights)
        )
        queries = torch.cat([queries, queries.new_zeros(1)])[matches]  # an empty image has none
        detail = context.detail.sample(images, points)
        logits = self._logits(context, images, queries, boxes, points.unbind(1), detail)
        focal, dice = focal_and_dice(logits, targets)
        return (focal * weights).sum() / totals.num_boxes, (dice * weights).sum() / totals.num_boxes

    def _logits(
        self,
        context: CropMaskContext,
        images: Tensor,
        queries: Tensor,
        boxes: Tensor,
        lines: Sequence[Tensor],
        detail: Tensor,
    ) -> Tensor:
        """[N, Y, X] at the columns [N, X] and rows [N, Y] where `detail` [N, C, Y, X] is from."""
        hint = 0.1 * self.query(context.states[images, queries])
        crops = self.encoder(context.features, images, boxes, hint)
        coarse = 2 * self.coarse(crops)[:, 0].float()
        kernel = self.kernel(crops.mean((2, 3))).float()
        average = context.detail.sample(images, to_pixels(boxes, self.encoder.places[::2]))
        coarse = coarse - (kernel * average.mean((2, 3))).sum(1)[:, None, None]
        (across, beside), (down, beyond) = (
            self._interpolation(boxes, line, axis) for axis, line in enumerate(lines)
        )
        with torch.autocast(boxes.device.type, enabled=False):
            logits = down @ coarse @ across.transpose(1, 2)
        fine = (detail * kernel[:, :, None, None]).sum(1)
        return logits + fine - _FALL * (beyond[:, :, None] + beside[:, None])

    def _interpolation(self, boxes: Tensor, line: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        """The weights [N, P, S] of a crop's cells at pixels [N, P], and how far outside it they
        lie [N, P]."""
        encoder = self.encoder
        places = (line - boxes[:, axis, None]) / box_sides(boxes)[:, axis, None] - 0.5
        cell = encoder.span / encoder.size
        last = (encoder.span - cell) / 2
        distances = (places.clamp(-last, last)[:, :, None] - encoder.places).abs()
        return (1 - distances / cell).relu(), (places.abs() - encoder.span / 2).relu()


def _read_masks(instances: Instances, objects: Tensor, points: Tensor) -> Tensor:
    """Whether the grids of points [N, 2, P] lie on their objects [N]: [N, P, P]."""
    if not (len(instances) and instances.has("gt_masks")):
        return torch.zeros(len(objects), _POINTS, _POINTS, dtype=torch.bool)
    masks = bitmasks(instances).cpu()
    xs, ys = points.floor().long().unbind(1)
    columns, rows = xs.clamp(0, masks.shape[2] - 1), ys.clamp(0, masks.shape[1] - 1)
    inside = (rows == ys)[:, :, None] & (columns == xs)[:, None]
    return masks[objects[:, None, None], rows[:, :, None], columns[:, None]] & inside
