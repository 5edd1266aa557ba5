"""Frozen batch norm folded into the convolution before it, in training as in inference."""

from typing import Any, Self

import torch
import torch.nn.functional as F
from detectron2.layers import Conv2d, FrozenBatchNorm2d
from detectron2.modeling.backbone.resnet import BottleneckBlock
from torch import Tensor, nn

from detr_d2.device import compute_dtype
from detr_d2.modeling.packed_kernel import Geometry, PackedKernel, runs_on_onednn


class FoldedConv2d(Conv2d):
    """Scales the kernel in place of the much larger activations. Parameter names are unchanged."""

    norm: Any
    _cached: tuple[Any, Tensor, Tensor] | None = None
    _packed: PackedKernel | None = None

    def __init__(self, conv: Conv2d) -> None:
        """Takes over the parameters, the norm and the input hooks of `conv`."""
        geometry = conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups
        super().__init__(conv.in_channels, conv.out_channels, *geometry, device="meta")
        self.weight, self.bias = conv.weight, conv.bias
        self.norm, self.activation = conv.norm, conv.activation
        self._forward_pre_hooks = conv._forward_pre_hooks

    def forward(self, x: Tensor, relu: bool = False) -> Tensor:
        """Where nothing learns, a CPU applies the ReLU as it writes the output."""
        if self.norm is None:  # baked
            weight, bias = self.weight, self.bias
        else:
            weight, bias = self._fold() if torch.compiler.is_compiling() else self._fold_cached()
        learns = torch.is_grad_enabled() and any(one.requires_grad for one in (x, weight, bias))
        is_packable = self.norm is not None and self.activation is None and not learns
        if is_packable and runs_on_onednn(x, weight.dtype):
            if self._packed is None or self._packed.weight is not weight:
                geometry = Geometry(self.padding, self.stride, self.dilation, self.groups)
                self._packed = PackedKernel(weight, bias, geometry)
            return self._packed(x, relu)
        x = F.conv2d(x, weight, bias, self.stride, self.padding, self.dilation, self.groups)
        x = x if self.activation is None else self.activation(x)
        return x.relu_() if relu else x

    def train(self, mode: bool = True) -> Self:
        # Fused optimizers need not count their writes in `_version`.
        self._cached = self._packed = None
        return super().train(mode)

    def bake(self) -> None:
        """Become a plain convolution for good, as an exported graph should have it."""
        weight, bias = self._fold()
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.bias = nn.Parameter(bias, requires_grad=False)
        self.norm = None

    def _fold(self) -> tuple[Tensor, Tensor]:
        scale, shift = self._scale_and_shift()
        return self.weight * scale, shift

    def _scale_and_shift(self) -> tuple[Tensor, Tensor]:
        """[C, 1, 1, 1] for the kernel, and the bias [C]."""
        norm = self.norm
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        offset = norm.running_mean if self.bias is None else norm.running_mean - self.bias
        return scale[:, None, None, None], norm.bias - offset * scale

    def _fold_cached(self) -> tuple[Tensor, Tensor]:
        """Keeps all that cannot change: the folded kernel or, while that learns, the scale."""
        learns = torch.is_grad_enabled() and self.weight.requires_grad
        if self.bias is not None and self.bias.requires_grad and torch.is_grad_enabled():
            return self._fold()
        dtype = compute_dtype(self.weight)
        version = None if learns else self.weight._version
        state = (dtype, self.weight.data_ptr(), version, self.norm.weight._version)
        if self._cached is None or self._cached[0] != state:
            with torch.inference_mode(False), torch.no_grad():
                scale, shift = self._scale_and_shift()
                kept = scale if learns else _Scale.apply(self.weight, scale, dtype)
                self._cached = state, kept, shift.to(dtype)
        _, kept, bias = self._cached
        return _Scale.apply(self.weight, kept, dtype) if learns else kept, bias


class _Scale(torch.autograd.Function):
    """A product that is cast as it is written, so that it takes one operator each way."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.scale = scale
        if weight.is_cpu:  # which would transpose a channels-last kernel on the way
            return (weight * scale).to(dtype)
        return torch.mul(weight, scale, out=torch.empty_like(weight, dtype=dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient * ctx.scale, None, None


class FoldedBottleneckBlock(BottleneckBlock):
    """Leaves its inner ReLUs to the convolutions."""

    def forward(self, x: Tensor) -> Tensor:
        if not all(type(conv) is FoldedConv2d for conv in (self.conv1, self.conv2)):
            return super().forward(x)  # a user has replaced one
        residual = self.conv3(self.conv2(self.conv1(x, relu=True), relu=True))
        return residual.add_(x if self.shortcut is None else self.shortcut(x)).relu_()


def fold_frozen_norms(model: nn.Module) -> None:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is Conv2d and isinstance(child.norm, FrozenBatchNorm2d):
                setattr(parent, name, FoldedConv2d(child))
        if type(parent) is BottleneckBlock and type(parent.conv1) is FoldedConv2d:
            parent.__class__ = FoldedBottleneckBlock
