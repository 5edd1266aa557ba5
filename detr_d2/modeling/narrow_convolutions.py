"""Keeps oneDNN from a shape on which it corrupts the heap.

In torch 2.10 and 2.16, that is the weight gradient of a strided, channels-last 1x1 convolution with
fewer input channels than a vector register holds.
"""

from functools import partial

from torch import Tensor, nn

_WIDEST_VECTOR = 16  # fp32 values, with AVX-512; AVX2 has 8


def unstride_narrow_convolutions(model: nn.Module) -> None:
    """Give them stride 1 on a subsampled input, which computes the same."""
    for conv in model.modules():
        if not isinstance(conv, nn.Conv2d) or conv.stride == (1, 1):
            continue
        is_pointwise = conv.kernel_size == (1, 1) and conv.padding == (0, 0)
        if is_pointwise and conv.in_channels // conv.groups < _WIDEST_VECTOR:
            conv.register_forward_pre_hook(partial(_subsample_input, conv.stride))
            conv.stride = (1, 1)


def _subsample_input(
    stride: tuple[int, ...], _: nn.Module, inputs: tuple[Tensor, ...]
) -> tuple[Tensor, ...]:
    return inputs[0][:, :, :: stride[0], :: stride[1]], *inputs[1:]
