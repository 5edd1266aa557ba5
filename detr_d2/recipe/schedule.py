"""The length of a run, and what follows from it."""

import logging
import math

import numpy as np
from detectron2.config import CfgNode
from detectron2.utils import comm

from detr_d2.config.automatic import get_value_or_base, is_automatic
from detr_d2.errors import UserError

logger = logging.getLogger(__name__)

# A model that has had less than this share of the recipe's shortest run labels too badly to gain.
_EARLIEST_LABELLING = 0.5
_LONGEST_STRETCH = 3  # of a run, by unlabeled images
_LONGEST_WARMUP = 1000


def check_batch(cfg: CfgNode) -> None:
    ranks, passes = comm.get_world_size(), cfg.SOLVER.ACCUMULATE
    if cfg.SOLVER.IMS_PER_BATCH % (ranks * passes):
        raise UserError(
            f"SOLVER.IMS_PER_BATCH {cfg.SOLVER.IMS_PER_BATCH} cannot be split evenly among "
            f"{ranks} processes and SOLVER.ACCUMULATE {passes}. Use a multiple of {ranks * passes}."
        )


def plan_self_training(cfg: CfgNode, labelled: int, unlabeled: int) -> float:
    """Returns how many times as long the unlabeled images make the run."""
    if unlabeled and is_automatic(cfg, "SELF_TRAINING.SHARE"):
        # A few of them must not crowd out the labelled ones.
        base_fraction = get_value_or_base(cfg, "SELF_TRAINING.SHARE")
        cfg.SELF_TRAINING.SHARE = min(base_fraction, unlabeled / (labelled + unlabeled))
    length, earliest = cfg.SOLVER.MAX_ITER, cfg.SOLVER.ITER_RANGE[0] * _EARLIEST_LABELLING
    if unlabeled and length and is_automatic(cfg, "SELF_TRAINING.START"):
        settings = cfg.SELF_TRAINING
        base_start = get_value_or_base(cfg, "SELF_TRAINING.START")
        settings.START = max(base_start, min(earliest / length, settings.END))
        if settings.START == settings.END:
            logger.warning(
                "In %d steps the model does not get good enough to label images, so the unlabeled "
                "ones are not used. Leave out SOLVER.MAX_ITER, or give SELF_TRAINING.START.",
                length,
            )
    return min(_LONGEST_STRETCH, 1 + unlabeled / labelled)


def plan_length(cfg: CfgNode, images: int, stretch: float = 1) -> None:
    solver, given = cfg.SOLVER, cfg.USER_KEYS
    if not solver.MAX_ITER:
        if not solver.EPOCHS:
            raise UserError("The run has no length. Give SOLVER.MAX_ITER or SOLVER.EPOCHS.")
        batch_size = get_value_or_base(cfg, "SOLVER.IMS_PER_BATCH")
        steps = math.ceil(solver.EPOCHS * max(1, images / batch_size))
        if "SOLVER.EPOCHS" not in given or "SOLVER.ITER_RANGE" in given:
            steps = round(stretch * int(np.clip(steps, *solver.ITER_RANGE)))
        solver.MAX_ITER = steps
    length = solver.MAX_ITER

    milestones = {round(step * length if step < 1 else step) for step in solver.STEPS}
    solver.STEPS = tuple(sorted(step for step in milestones if 0 < step < length))
    if "SOLVER.WARMUP_ITERS" not in given:
        longest = _LONGEST_WARMUP if solver.WARMUP_ITERS < 0 else solver.WARMUP_ITERS
        solver.WARMUP_ITERS = min(longest, int(solver.WARMUP_FRACTION * length))
    evaluation_count = get_value_or_base(cfg, "TEST.EVALUATIONS")
    if not cfg.TEST.EVAL_PERIOD and evaluation_count and "TEST.EVAL_PERIOD" not in given:
        cfg.TEST.EVAL_PERIOD = math.ceil(length / evaluation_count)
