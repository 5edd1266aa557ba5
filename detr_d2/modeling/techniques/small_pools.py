"""Large max-pools as chains of small ones with the same output, for NPUs that limit kernel size."""

from collections.abc import Sequence

import torch.nn.functional as F
from detectron2.layers import CNNBlockBase
from detectron2.modeling.backbone import BasicStem
from torch import Tensor, nn

from detr_d2.errors import UserError


class ChainedStem(CNNBlockBase):
    """Detectron2's stem pools with a function call, which cannot be swapped as a module can."""

    def __init__(self, stem: BasicStem, limit: int) -> None:
        super().__init__(stem.in_channels, stem.out_channels, stem.stride)
        self.conv1 = stem.conv1
        self.pool = pool_chain(nn.MaxPool2d(3, stride=2, padding=1), limit)

    def forward(self, x: Tensor) -> Tensor:
        return self.pool(F.relu_(self.conv1(x)))


def pool_chain(pool: nn.MaxPool2d, limit: int) -> nn.Sequential:
    """Pools of stride 1 add their reaches; the last one applies the stride."""
    if pool.ceil_mode or _pair(pool.dilation) != (1, 1):
        raise UserError(f"MODEL.MAX_POOL_KERNEL cannot split {pool}: it is dilated or rounds up.")
    reach, padding = [size - 1 for size in _pair(pool.kernel_size)], list(_pair(pool.padding))
    chain = nn.Sequential()
    while any(reach):
        rows, columns = (min(left, limit - 1) + 1 for left in reach)
        pads = min(padding[0], rows // 2), min(padding[1], columns // 2)
        reach = [reach[0] - rows + 1, reach[1] - columns + 1]
        padding = [padding[0] - pads[0], padding[1] - pads[1]]
        chain.append(nn.MaxPool2d((rows, columns), 1 if any(reach) else pool.stride, pads))
    return chain


def limit_pool_kernels(model: nn.Module, limit: int) -> None:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is BasicStem:
                setattr(parent, name, ChainedStem(child, limit))
            elif isinstance(child, nn.MaxPool2d) and max(_pair(child.kernel_size)) > limit:
                setattr(parent, name, pool_chain(child, limit))


def _pair(size: int | Sequence[int]) -> tuple[int, ...]:
    return (size, size) if isinstance(size, int) else tuple(size)
