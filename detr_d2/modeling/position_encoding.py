"""Position encodings: which cells are not padding, [B, h, w] -> [B, S, D]."""

import math

import torch
from torch import Tensor, nn


class PositionEmbeddingSine(nn.Module):
    """Sines and cosines of each coordinate, scaled so that the unpadded image spans one turn."""

    periods: Tensor

    def __init__(self, d_model: int) -> None:
        super().__init__()
        periods = 10000 ** (torch.arange(d_model // 4) / (d_model // 4))
        self.register_buffer("periods", periods, persistent=False)

    def forward(self, not_mask: Tensor) -> Tensor:
        rows, columns = self._encode(not_mask[:, :, 0]), self._encode(not_mask[:, 0, :])
        return _join(rows[:, :, None], columns[:, None])

    def _encode(self, not_mask: Tensor) -> Tensor:
        steps = not_mask.float().cumsum(1)
        normalized = steps / (steps[:, -1:] + 1e-6)
        angles = (normalized * (2 * math.pi))[:, :, None] / self.periods
        return torch.stack([angles.sin(), angles.cos()], dim=3).flatten(2)


class PositionEmbeddingLearned(nn.Module):
    """One vector a row and one a column. On a map beyond 50 cells, neighbours share theirs."""

    CELLS = 50

    def __init__(self, d_model: int) -> None:
        super().__init__()
        self.row_embed = nn.Embedding(self.CELLS, d_model // 2)
        self.col_embed = nn.Embedding(self.CELLS, d_model // 2)
        nn.init.uniform_(self.row_embed.weight)
        nn.init.uniform_(self.col_embed.weight)

    def forward(self, not_mask: Tensor) -> Tensor:
        rows = self.row_embed(self._indices(not_mask[:, :, 0]))
        columns = self.col_embed(self._indices(not_mask[:, 0, :]))
        return _join(columns[:, None], rows[:, :, None])

    def _indices(self, not_mask: Tensor) -> Tensor:
        steps = not_mask.long().cumsum(1)
        return (steps - 1) * self.CELLS // steps[:, -1:].clamp(min=self.CELLS)


def _join(first: Tensor, second: Tensor) -> Tensor:
    return torch.cat(torch.broadcast_tensors(first, second), dim=3).flatten(1, 2)
