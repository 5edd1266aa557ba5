"""Moves the sides of predicted boxes onto the edges that the backbone's finer levels show.

The decoder sees only the coarsest level. As in RefineBox (Chen et al., 2023), a small head that is
the same for every class corrects its boxes. This one learns from jittered copies of the true boxes,
so it gets many examples from few labels and does not wait for the detector to be good.
"""

from collections.abc import Sequence

import torch
from detectron2.layers import ShapeSpec
from torch import Tensor, nn

from detr_d2.modeling.boxes import box_cxcywh_to_xyxy
from detr_d2.modeling.heads.crop_encoder import WIDTH, CropEncoder, FeatureMap, box_sides
from detr_d2.modeling.jitter import JitteredBoxes

JITTER = 0.1  # of the boxes that it trains on
_REACH = 0.2  # how far from a side, as a share of the box, cells have a say at first
_LONGEST_MOVE = 0.45  # as a share of the box, so that opposite sides never cross
_LOSS_WEIGHT = 4.0
_TRUST = 0.75  # in prediction; the decoder's box is an estimate too, and errs in other ways


class BoxRefiner(nn.Module):
    """Each cell of a crop votes on each side. It starts without effect."""

    cell_places: Tensor
    prior: Tensor

    def __init__(self, shapes: Sequence[ShapeSpec]) -> None:
        super().__init__()
        self.encoder = CropEncoder(shapes, size=8, span=1.5, dilations=(1, 2))
        self.votes = nn.Conv2d(WIDTH, 8, 1)  # a weight and an offset for each side
        for parameter in self.votes.parameters():
            nn.init.zeros_(parameter)
        x, y = torch.meshgrid(self.encoder.places, self.encoder.places, indexing="xy")
        cell_places = torch.stack([x, y, x, y]).flatten(1)  # [4, S * S]
        distances = cell_places - torch.tensor([-0.5, -0.5, 0.5, 0.5])[:, None]
        prior = -((distances / _REACH) ** 2) / 2
        cell_places = cell_places - (prior.softmax(1) * cell_places).sum(1, keepdim=True)
        self.register_buffer("cell_places", cell_places, persistent=False)
        self.register_buffer("prior", prior, persistent=False)

    def forward(self, features: FeatureMap, images: Tensor, boxes: Tensor) -> Tensor:
        """Corners [N, 4] in pixels, and the same refined."""
        votes = self.votes(self.encoder(features, images, boxes)).float().flatten(2)
        weights = (self.prior + 2 * votes[:, :4]).softmax(2)
        moves = (weights * (self.cell_places + 0.1 * votes[:, 4:])).sum(2)
        return boxes + moves.clamp(-_LONGEST_MOVE, _LONGEST_MOVE) * box_sides(boxes).repeat(1, 2)

    def refine(self, features: FeatureMap, boxes: Tensor) -> Tensor:
        """Predicted boxes [B, Q, 4], (cx, cy, w, h) normalized by the unpadded image."""
        scale = features.image_sizes.repeat(1, 2)[:, None]
        corners = (box_cxcywh_to_xyxy(boxes) * scale).flatten(0, 1)
        images = torch.arange(boxes.shape[0], device=boxes.device)[:, None].expand(boxes.shape[:2])
        moves = self(features, images.flatten(), corners) - corners
        starts, ends = (_TRUST * moves.reshape_as(boxes) / scale).split(2, dim=2)
        return boxes + torch.cat([(starts + ends) / 2, ends - starts], dim=2)

    def sum_losses(self, features: FeatureMap, copies: JitteredBoxes) -> Tensor:
        """The L1 error of the sides, relative to each object's size, summed over the objects."""
        errors = (self(features, copies.images, copies.boxes) - copies.true_boxes).abs()
        relative = errors / box_sides(copies.true_boxes).clamp(min=2).repeat(1, 2)
        return _LOSS_WEIGHT * (relative.mean(1) * copies.weights).sum()
