"""Batch feature erasing: training with one rectangle of the features missing, as in occlusion."""

import torch
from detectron2.modeling import Backbone
from torch import Tensor, nn


class FeatureErasing(nn.Module):
    """Zeroes the same part of every image, at every level of the backbone's output."""

    def __init__(self, prob: float, size: tuple[float, float]) -> None:
        super().__init__()
        self.prob, self.size = prob, size

    def forward(self, features: dict[str, Tensor]) -> dict[str, Tensor]:
        if not self.training:
            return features
        chance, down, across = torch.rand(3).tolist()
        if chance >= self.prob:
            return features
        erased = {}
        for name, level in features.items():
            keep = torch.ones_like(level[0, 0])
            rows, columns = keep.shape
            keep[_span(rows, self.size[0], down), _span(columns, self.size[1], across)] = 0
            erased[name] = level * keep
        return erased


def erase_features(model: nn.Module, prob: float, size: tuple[float, float]) -> None:
    outermost = next(module for module in model.modules() if isinstance(module, Backbone))
    outermost.erasing = FeatureErasing(prob, size)
    outermost.register_forward_hook(lambda backbone, _, features: backbone.erasing(features))


def _span(cells: int, fraction: float, place: float) -> slice:
    length = max(1, round(cells * fraction))
    start = int(place * (cells - length + 1))
    return slice(start, start + length)
