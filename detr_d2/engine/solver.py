"""The optimizer, its schedule, clipping, loss scaling, and skipping a non-finite step."""

import warnings
from collections import defaultdict
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.solver import get_default_optimizer_params
from torch import Tensor, nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_, get_total_norm
from torch.optim.lr_scheduler import LRScheduler

from detr_d2.engine.lars import LARS
from detr_d2.errors import UserError


class Solver:
    """Turns gradients into new weights, with any optimizer and scheduler."""

    def __init__(
        self,
        cfg: CfgNode,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        scheduler: LRScheduler,
        dtype: torch.dtype,
    ) -> None:
        self.parameters = [p for p in model.parameters() if p.requires_grad]
        self.clipping, self.base_rate = cfg.SOLVER.CLIP_GRADIENTS, cfg.SOLVER.BASE_LR
        self.optimizer, self.scheduler = optimizer, scheduler
        self.scaler = torch.amp.GradScaler(
            self.parameters[0].device.type, init_scale=2.0**10, enabled=dtype == torch.float16
        )

    def schedule(self, iteration: int) -> float:
        """Returns the rate of parameters that have no multiplier.

        A resumed run replays the schedule rather than loading it, and so can take a new one.
        """
        with warnings.catch_warnings(action="ignore"):  # of steps without an optimizer step
            while self.scheduler.last_epoch < iteration:
                self.scheduler.step()
        groups = self.optimizer.param_groups
        peak = max(group.get("initial_lr", group["lr"]) for group in groups)
        return self.base_rate * max(group["lr"] for group in groups) / (peak or 1)

    def backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()

    def step(self, loss: Tensor, lr_scale: float) -> Tensor:
        """Returns the gradients' norm. If it or the loss is not finite, nothing changes."""
        self.scaler.unscale_(self.optimizer)
        gradients = [p.grad for p in self.parameters if p.grad is not None]
        whole = self.clipping.CLIP_TYPE == "full_model"
        norm = get_total_norm(gradients, self.clipping.NORM_TYPE if whole else 2.0, foreach=True)
        if self.clipping.ENABLED:
            self._clip(norm)
        broken = ~(norm + loss).isfinite()
        rates = [group["lr"] for group in self.optimizer.param_groups]
        self._set_rates([rate * lr_scale for rate in rates])
        if _skips_on_device(self.optimizer):
            # GradScaler's protocol: the fused kernel skips on the device, so nothing waits for it.
            self.optimizer.found_inf = broken.float()  # type: ignore[attr-defined]
            self.optimizer.step()
        elif not broken:
            self.optimizer.step()
        self._set_rates(rates)
        self.scaler.update()
        self.optimizer.zero_grad()
        return norm

    def state_dict(self) -> dict[str, Any]:
        return {"moments": self.optimizer.state_dict()["state"], "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state["moments"]})
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])

    def _set_rates(self, rates: list[float]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate

    def _clip(self, norm: Tensor) -> None:
        if self.clipping.CLIP_TYPE == "full_model":
            clip_grads_with_norm_(self.parameters, self.clipping.CLIP_VALUE, norm, foreach=True)
        elif self.clipping.CLIP_TYPE == "value":
            clip_grad_value_(self.parameters, self.clipping.CLIP_VALUE)
        else:
            for parameter in self.parameters:
                clip_grad_norm_(parameter, self.clipping.CLIP_VALUE, self.clipping.NORM_TYPE)


def _skips_on_device(optimizer: torch.optim.Optimizer) -> bool:
    # Fused SGD leaves its momentum uninitialised if it skips its first step.
    is_started_sgd = type(optimizer) in (torch.optim.SGD, LARS) and bool(optimizer.state)
    can_skip = is_started_sgd or isinstance(optimizer, torch.optim.AdamW)
    return can_skip and optimizer.defaults["fused"]


def build_optimizer(cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
    solver = cfg.SOLVER
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError("Every weight is frozen, so there is nothing to train.")
    multipliers = {
        "backbone": solver.BACKBONE_MULTIPLIER,
        "network.backbone": solver.BACKBONE_MULTIPLIER,
        "network.class_embed": solver.CLASS_HEAD_MULTIPLIER,
        "network.region_head": solver.CLASS_HEAD_MULTIPLIER,
        "network.box_refiner": solver.BOX_REFINER_MULTIPLIER,
        "network.mask_head": solver.MASK_HEAD_MULTIPLIER,
    }
    names = {parameter: name for name, parameter in model.named_parameters()}
    # Detectron2 makes a group for each tensor, and a fused optimizer one launch for each group.
    merged = defaultdict(list)
    for group in get_default_optimizer_params(
        model,
        base_lr=solver.BASE_LR,
        weight_decay=solver.WEIGHT_DECAY,
        weight_decay_norm=solver.WEIGHT_DECAY_NORM,
        bias_lr_factor=solver.BIAS_LR_FACTOR,
        weight_decay_bias=solver.WEIGHT_DECAY_BIAS,
    ):
        for parameter in group["params"]:
            part = next((p for p in multipliers if names[parameter].startswith(f"{p}.")), "")
            rate = group.get("lr", solver.BASE_LR) * multipliers.get(part, 1.0)
            # The part is in the key, so that a resumed run at another rate has the same groups.
            merged[part, rate, group.get("weight_decay", solver.WEIGHT_DECAY)].append(parameter)
    groups = [
        {"params": parameters, "lr": rate, "weight_decay": decay}
        for (_, rate, decay), parameters in merged.items()
    ]
    if solver.OPTIMIZER == "ADAMW":
        return torch.optim.AdamW(groups, fused=True)
    if solver.OPTIMIZER == "LARS":
        return LARS(groups, solver.MOMENTUM)
    return torch.optim.SGD(groups, momentum=solver.MOMENTUM, nesterov=solver.NESTEROV, fused=True)
