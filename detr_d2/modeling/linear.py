"""The transformer's linear layer."""

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detr_d2.device import compute_dtype
from detr_d2.modeling.packed_kernel import Geometry, PackedKernel, runs_on_onednn


class Linear(nn.Linear):
    """On a CPU it is a 1x1 convolution, for oneDNN: MKL's matmul is half as fast on AMD's CPUs."""

    casts: tuple[Tensor, Tensor] | None = None  # weight and bias, while `WeightCasts` is applied
    _packed: tuple[Any, PackedKernel] | None = None

    def forward(self, input: Tensor, relu: bool = False) -> Tensor:
        weight, bias = self.casts or (self.weight, self.bias)
        dtype = compute_dtype(weight)
        learns = torch.is_grad_enabled() and (input.requires_grad or weight.requires_grad)
        if learns:
            self._packed = None  # fused optimizers need not count their writes in `_version`
        # In bf16, matrix products are oneDNN's already, and only packing gains.
        if not runs_on_onednn(input, dtype) or (learns and dtype != torch.float32):
            output = F.linear(input, weight, bias)
            return F.relu(output) if relu else output
        if learns:  # on a column of pixels, the weight gradient takes 2 to 5 times as long
            row = input.reshape(1, 1, -1, self.in_features).permute(0, 3, 1, 2)
            output = torch.mkldnn_convolution(row, weight[:, :, None, None], bias, *Geometry())
            output = F.relu(output) if relu else output
        else:
            column = input.reshape(1, -1, 1, self.in_features).permute(0, 3, 1, 2)
            output = self._kernel(weight, bias, dtype)(column, relu)
        return output.permute(0, 2, 3, 1).reshape(*input.shape[:-1], self.out_features)

    def train(self, mode: bool = True) -> Self:
        self._packed = None
        return super().train(mode)

    def _kernel(self, weight: Tensor, bias: Tensor, dtype: torch.dtype) -> PackedKernel:
        state = dtype, weight.data_ptr(), self.weight._version, self.bias._version
        if self._packed is None or self._packed[0] != state:
            kernel, bias = weight.detach().to(dtype)[:, :, None, None], bias.detach().to(dtype)
            self._packed = state, PackedKernel(kernel, bias, Geometry())
        return self._packed[1]
