"""An exponential moving average of a model's weights."""

import copy

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn


def running_statistics(model: nn.Module) -> list[Tensor]:
    norms = [m for m in model.modules() if getattr(m, "track_running_stats", False)]
    return [buffer for norm in norms for buffer in norm.buffers() if buffer.is_floating_point()]


class ModelEMA:
    def __init__(self, model: nn.Module, decay: float) -> None:
        self.decay = decay
        self.model = copy.deepcopy(model).eval()
        # Only what training moves is averaged.
        self._live, self._averaged = (
            [p.detach() for p in one.parameters() if p.requires_grad] + running_statistics(one)
            for one in (model, self.model)
        )
        self.model.requires_grad_(False)

    @torch.no_grad()
    def update(self, iteration: int) -> None:
        """Early on it spans the last tenth of the run, so that the starting weights fade fast."""
        decay = min(self.decay, (1 + iteration) / (10 + iteration))
        get_ema_multi_avg_fn(decay)(self._averaged, self._live, iteration)
