"""The hook that solves for the projection before the first step."""

import math
from contextlib import closing
from itertools import islice

import torch
from detectron2.engine import HookBase
from detectron2.utils import comm

from detr_d2.device import autocast, training_dtype
from detr_d2.interrupts import interruptible
from detr_d2.progress import tracked

_VIEWS = 1024
_EVERY = 3  # of a view's regions, which overlap


class ProjectionStart(HookBase):
    """A random projection would take hundreds of steps, and harm the backbone meanwhile."""

    @torch.no_grad()
    def before_train(self) -> None:
        trainer, cfg = self.trainer, self.trainer.cfg
        if trainer.start_iter:
            return
        model, steps = trainer.model, math.ceil(_VIEWS / cfg.SOLVER.IMS_PER_BATCH)
        steps, pairs = min(steps, cfg.SOLVER.MAX_ITER), []
        with closing(batch for batch in trainer.data_loader) as batches:
            first = tracked(islice(batches, steps), "Solving for the projection", steps, "batch")
            for samples in interruptible(first):
                with autocast(model.device, training_dtype(cfg)):
                    pair = model.pooled_with_targets(samples[0])
                pairs.append([one[:, ::_EVERY].half().cpu() for one in pair])
        everyone = (pair for share in comm.all_gather(pairs) for pair in share)
        stacked = (torch.cat(parts).to(model.device) for parts in zip(*everyone, strict=True))
        model.distillation.solve(*stacked)
