"""LARS (You et al., 2017), with the steps of Lightly's. That one waits for a GPU twice a tensor."""

from typing import Any

import torch

_TRUST, _EPSILON = 0.001, 1e-8


class LARS(torch.optim.SGD):
    """SGD on gradients that are scaled to each tensor's norm, in the groups with weight decay."""

    def __init__(self, groups: list[dict[str, Any]], momentum: float) -> None:
        moved = [g | {"lars_decay": g["weight_decay"], "weight_decay": 0.0} for g in groups]
        super().__init__(moved, momentum=momentum, fused=True)
        self.register_step_pre_hook(_scale_gradients)


@torch.no_grad()
def _scale_gradients(optimizer: torch.optim.Optimizer, *_: object) -> None:
    for group in optimizer.param_groups:
        weights = [weight for weight in group["params"] if weight.grad is not None]
        if not (weights and (decay := group["lars_decay"])):
            continue
        gradients = [weight.grad for weight in weights]
        weight_norms, norms = (torch.stack(torch._foreach_norm(x)) for x in (weights, gradients))
        is_scaled = (weight_norms > 0) & (norms > 0)
        ratios = _TRUST * weight_norms / (norms + decay * weight_norms + _EPSILON)
        scales, decays = torch.where(is_scaled, ratios, 1), is_scaled * ratios * decay
        torch._foreach_mul_(gradients, scales.unbind())
        torch._foreach_addcmul_(gradients, weights, decays.unbind())
