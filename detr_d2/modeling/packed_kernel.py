"""A constant kernel in the layouts that oneDNN computes in on a CPU.

A plain convolution rearranges its kernel on every call, which for small images is a quarter of the
time. These are the operators that `torch.compile` uses to avoid that.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from detr_d2.errors import UserError

_MOST_SHAPES = 4096


class Geometry(NamedTuple):
    padding: Sequence[int] = (0, 0)
    stride: Sequence[int] = (1, 1)
    dilation: Sequence[int] = (1, 1)
    groups: int = 1


def runs_on_onednn(x: Tensor, dtype: torch.dtype) -> bool:
    """`torch.backends.mkldnn.enabled` turns it off. Graphs record the plain operators."""
    is_recorded = torch.compiler.is_compiling() or torch.jit.is_tracing()
    is_usable = not is_recorded and x.is_cpu and x.numel() > 0 and torch.backends.mkldnn.enabled
    return bool(is_usable) and dtype in _onednn_dtypes()


@cache
def _onednn_dtypes() -> tuple[torch.dtype, ...]:
    if not torch.backends.mkldnn.is_available() or torch.ops.mkldnn._is_mkldnn_acl_supported():
        return ()  # Arm's kernels have layouts of their own
    has_bf16 = torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return (torch.float32, torch.bfloat16) if has_bf16 else (torch.float32,)


class PackedKernel:
    """The best layout depends on the input's shape, but all shapes share a few of them."""

    def __init__(self, weight: Tensor, bias: Tensor, geometry: Geometry) -> None:
        if not (weight.sum() + bias.sum()).isfinite():  # the ReLU would hide it
            raise UserError("The model's weights are not finite. Use an earlier checkpoint.")
        self.weight, self.bias, self.geometry = weight, bias, geometry
        self._by_layout: dict[bytes, Tensor] = {}
        self._by_shape: dict[tuple[int, ...], Tensor] = {}

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Packed tensors can be neither copied nor pickled."""
        return type(self), (self.weight, self.bias, self.geometry)

    def __call__(self, x: Tensor, relu: bool = False) -> Tensor:
        """Without gradients. Its ReLU turns a NaN of `x` into 0, so a shortcut must carry it on."""
        x = x.to(self.weight.dtype, memory_format=torch.channels_last)
        operands = x, self._packed_for(x.shape), self.bias, *self.geometry
        return torch.ops.mkldnn._convolution_pointwise(
            *operands, "relu" if relu else "none", [], ""
        )

    def _packed_for(self, shape: torch.Size) -> Tensor:
        key = *shape, torch.get_num_threads()
        if (packed := self._by_shape.get(key)) is None:
            if len(self._by_shape) >= _MOST_SHAPES:
                self._by_shape.clear()
            onednn = torch.ops.mkldnn
            packed = onednn._reorder_convolution_weight(self.weight, *self.geometry, list(shape))
            layout = onednn._get_mkldnn_serialized_md(packed).numpy().tobytes()
            packed = self._by_shape[key] = self._by_layout.setdefault(layout, packed)
        return packed
