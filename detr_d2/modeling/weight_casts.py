"""Linear layers' weights in autocast's format, cast together rather than one by one.

A GPU step is bound by how many operators the host launches, and these casts were a seventh of them.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from detr_d2.modeling.linear import Linear


class WeightCasts(nn.Module):
    """Without gradients, the casts are kept until a weight changes."""

    def __init__(self, layers: Sequence[Linear]) -> None:
        super().__init__()
        self.layers = layers  # a plain list, so that they stay children of their own parents
        self.kept: tuple[Any, Sequence[Tensor]] | None = None

    @contextmanager
    def applied(self, device: str) -> Iterator[None]:
        if not torch.is_autocast_enabled(device) or torch.compiler.is_compiling():
            yield
            return
        casts = self._cast(torch.get_autocast_dtype(device))
        for layer, weight, bias in zip(self.layers, casts[::2], casts[1::2], strict=True):
            layer.casts = weight, bias
        try:
            yield
        finally:
            for layer in self.layers:
                layer.casts = None

    def _cast(self, dtype: torch.dtype) -> Sequence[Tensor]:
        tensors = [tensor for layer in self.layers for tensor in (layer.weight, layer.bias)]
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            self.kept = None  # fused optimizers need not count their writes in `_version`
            return _CastAll.apply(dtype, *tensors)
        state = dtype, [(tensor.data_ptr(), tensor._version) for tensor in tensors]
        if self.kept is None or self.kept[0] != state:
            with torch.inference_mode(False), torch.no_grad():
                self.kept = state, _copies(tensors, dtype)
        return self.kept[1]


class _CastAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.dtype = tensors[0].dtype
        return _copies(tensors, dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_copies(gradients, ctx.dtype)


def _copies(tensors: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, ...]:
    copies = tuple(torch.empty_like(tensor, dtype=dtype) for tensor in tensors)
    torch._foreach_copy_(copies, tuple(tensors))
    return copies
