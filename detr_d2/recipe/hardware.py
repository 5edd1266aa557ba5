"""Settings that follow from the device."""

import logging
import math

from detectron2.config import CfgNode
from detectron2.utils import comm

from detr_d2.config.automatic import get_value_or_base, is_automatic
from detr_d2.data.datasets.loading import Records
from detr_d2.data.tile_grid import uses_tiles
from detr_d2.device import card_memory

logger = logging.getLogger(__name__)

_BYTES_A_PIXEL = 1100  # of the canvas, in 16 bits: twice what a step takes on a CPU
_FIXED_BYTES = 3 * 2**30  # weights, gradients, moments, the average, a teacher and CUDA itself
_USABLE = 0.8  # of a card's memory
_LEAST_BATCHES_AN_EPOCH = 4


def plan_precision(cfg: CfgNode) -> None:
    """DETR is validated in the precision that trains it, and its checkpoint predicts so."""
    amp = cfg.SOLVER.AMP
    is_open = is_automatic(cfg, "TEST.PRECISION") and cfg.MODEL.META_ARCHITECTURE == "Detr"
    if is_open and amp.ENABLED:
        cfg.TEST.PRECISION = amp.PRECISION


def plan_batch(cfg: CfgNode, records: Records) -> None:
    """A GPU waits for the host at a CPU's batch size, so further images are nearly free."""
    solver = cfg.SOLVER
    if not is_automatic(cfg, "SOLVER.IMS_PER_BATCH"):
        return
    solver.IMS_PER_BATCH = get_value_or_base(cfg, "SOLVER.IMS_PER_BATCH")
    if not solver.MAX_IMS_PER_BATCH:
        return
    ranks, memory = comm.get_world_size(), min(comm.all_gather(card_memory(cfg.MODEL.DEVICE)))
    fitting = (_USABLE * memory - _FIXED_BYTES) / _bytes_an_image(cfg, records)
    limits = [solver.MAX_IMS_PER_BATCH, fitting * ranks]
    if not uses_tiles(cfg):
        limits.append(len(records) / _LEAST_BATCHES_AN_EPOCH)
    if cfg.MODEL.MASK_ON and not cfg.MODEL.DETR.CROP_MASK_HEAD:  # memory then goes by the objects
        limits.append(0)
    batch = max(solver.IMS_PER_BATCH, ranks, min(limits))
    factor = 2 ** int(math.log2(batch / solver.IMS_PER_BATCH))
    if factor > 1:
        solver.IMS_PER_BATCH *= factor
        if "SOLVER.BASE_LR" not in cfg.USER_KEYS:
            solver.BASE_LR *= math.sqrt(factor)  # the rule for Adam
        logger.info("%d images a step, at a rate of %g.", solver.IMS_PER_BATCH, solver.BASE_LR)


def _bytes_an_image(cfg: CfgNode, records: Records) -> float:
    inputs, sizes = cfg.INPUT, records.image_sizes
    short = max(inputs.MIN_SIZE_TRAIN)
    long = min(inputs.MAX_SIZE_TRAIN, short * float((sizes.max(1) / sizes.min(1)).max()))
    is_fp32 = not cfg.SOLVER.AMP.ENABLED or cfg.SOLVER.AMP.PRECISION == "fp32"
    depth = max(1, cfg.MODEL.RESNETS.DEPTH / 50)
    # A batch may hold an upright image beside a lying one.
    return _BYTES_A_PIXEL * long**2 * cfg.MODEL.RESNETS.RES5_DILATION * depth * (1 + is_fp32)
