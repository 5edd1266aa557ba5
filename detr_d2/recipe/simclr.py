"""The settings of pretraining that follow from the device, the images and the start."""

import logging
from collections.abc import Sequence

from detectron2.config import CfgNode
from detectron2.utils import comm

from detr_d2.checkpoint.portable_names import is_resnet
from detr_d2.checkpoint.weights import Weights
from detr_d2.config.automatic import is_automatic
from detr_d2.config.loading import load_config, lookup
from detr_d2.errors import UserError

logger = logging.getLogger(__name__)


def plan_architecture(cfg: CfgNode, resumed: Weights | None) -> None:
    if not cfg.DATASETS.UNLABELED:
        raise UserError("There are no images. Give --images DIR.")
    if cfg.SOLVER.ACCUMULATE > 1:
        raise UserError(
            "SOLVER.ACCUMULATE adds no negatives to SimCLR's loss. Lower SOLVER.IMS_PER_BATCH or "
            "SIMCLR.INPUT_SIZE instead, or use more GPUs."
        )
    if cfg.MODEL.FEATURE_ERASING.PROB or cfg.TEST.CENTER_NMS.ENABLED:
        raise UserError("Feature erasing and NMS belong to detection. Use a SimCLR config.")
    if cfg.MODEL.META_ARCHITECTURE in ("Detr", "GeneralizedRCNN", "RetinaNet", "PanopticFPN"):
        # A detector's config gives the backbone; its solver would not suit SimCLR.
        has_start = cfg.MODEL.WEIGHTS or cfg.MODEL.BASE_WEIGHTS
        _take_recipe(cfg, "simclr_r50_distill" if has_start else "simclr_r50")
    is_declined = "MODEL.TEACHER.WEIGHTS" in cfg.USER_KEYS and not cfg.MODEL.TEACHER.WEIGHTS
    began_without = resumed and not resumed.facts.get("MODEL.TEACHER.ARCHITECTURE")
    is_default = cfg.MODEL.TEACHER.WEIGHTS and "MODEL.TEACHER.WEIGHTS" not in cfg.USER_KEYS
    # Distillation's rates would ruin a backbone under NT-Xent alone.
    if (is_declined and cfg.SIMCLR.DRIFT_WEIGHT) or (began_without and is_default):
        _take_recipe(cfg, "simclr_r50_adapt")


def _take_recipe(cfg: CfgNode, recipe: str) -> None:
    taken = ("SOLVER.", "SIMCLR.", "MODEL.BACKBONE.FREEZE_AT", "MODEL.TEACHER.")
    own = load_config(recipe, {k: lookup(cfg, k) for k in cfg.USER_KEYS if k.startswith(taken)})
    cfg.SOLVER, cfg.SIMCLR, cfg.MODEL.TEACHER = own.SOLVER, own.SIMCLR, own.MODEL.TEACHER
    cfg.MODEL.META_ARCHITECTURE = "SimCLR"
    cfg.MODEL.BACKBONE.FREEZE_AT = own.MODEL.BACKBONE.FREEZE_AT
    if cfg.MODEL.RESNETS.NORM == "FrozenBN" and "MODEL.RESNETS.NORM" not in cfg.USER_KEYS:
        cfg.MODEL.RESNETS.NORM = own.MODEL.RESNETS.NORM


def plan_batch(cfg: CfgNode, images: int) -> None:
    solver, ranks = cfg.SOLVER, comm.get_world_size()
    limits = {"there are no more images": images}
    is_cpu = cfg.MODEL.DEVICE == "cpu"
    if is_automatic(cfg, "SOLVER.IMS_PER_BATCH"):
        solver.IMS_PER_BATCH = cfg.SIMCLR.GPU_BATCH
        if is_cpu:
            limits["this is a CPU"] = cfg.SIMCLR.CPU_BATCH * ranks
    if is_cpu and "SOLVER.ITER_RANGE" not in cfg.USER_KEYS:
        low, high = solver.ITER_RANGE
        most = min(high, cfg.SIMCLR.CPU_MAX_ITER or high)
        solver.ITER_RANGE = (min(low, most), most)
    reason = min(limits, key=limits.__getitem__)
    if limits[reason] < solver.IMS_PER_BATCH:
        solver.IMS_PER_BATCH = limits[reason] // ranks * ranks
        logger.info("The batch is lowered to %d images, as %s.", solver.IMS_PER_BATCH, reason)
    if max(2, ranks) > solver.IMS_PER_BATCH:
        raise UserError("SimCLR needs a batch of at least 2 images, and one for each process.")


def check_start(cfg: CfgNode, sources: Sequence[Weights]) -> None:
    """From scratch, frozen layers would stay random, and frozen norms would normalise nothing."""
    if sources and sources[0].facts.get("MODEL.DETR.RESNET_BLOCKS") and sources[0].is_detr:
        raise UserError(f"{sources[0].name} is pruned. Pretrain a whole ResNet, and prune that.")
    if any(is_resnet(name) for source in sources for name in source.tensors):
        return
    if (
        cfg.MODEL.RESNETS.NORM == "FrozenBN"
        or cfg.MODEL.BACKBONE.FREEZE_AT
        or cfg.SIMCLR.DRIFT_WEIGHT
    ):
        raise UserError(
            "This config adapts a trained backbone, but MODEL.WEIGHTS gives none. "
            "To pretrain from scratch, use --config-file configs/simclr_r50.yaml."
        )
