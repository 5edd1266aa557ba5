"""Values that request a setting from the recipe, which derives it from the data or hardware."""

from typing import Any

from detectron2.config import CfgNode

from detr_d2.config.loading import lookup, update

# By key: the automatic value, and the base value that the recipe adjusts or falls back to.
_AUTOMATIC_VALUES: dict[str, tuple[Any, Any]] = {
    "SOLVER.IMS_PER_BATCH": (0, 4),
    "TEST.PRECISION": ("", "fp32"),
    "TEST.EVALUATIONS": (-1, 4),
    "INPUT.TILES.OVERLAP": (-1, 0.25),
    "INPUT.TILES.WHOLE_IMAGES": (-1, 0.15),
    "SELF_TRAINING.START": (-1, 0.3),
    "SELF_TRAINING.SHARE": (-1, 0.8),
}


def is_automatic(cfg: CfgNode, key: str) -> bool:
    value = lookup(cfg, key)
    if key in ("SEED", "SOLVER.WARMUP_ITERS", "INPUT.TILES.SIDE"):
        return value < 0
    if key in ("MODEL.RESNETS.RES5_DILATION", "INPUT.MIN_SIZE_TRAIN", "INPUT.PIXEL_RANGE"):
        return not value
    if key in ("MODEL.DETR.NUM_CLASSES", "MODEL.DETR.STUFF_CLASSES"):
        return not value
    if key == "INPUT.MIN_SIZE_TEST":  # without AUTO_SIZE, 0 disables resizing
        return cfg.INPUT.AUTO_SIZE and not value
    return key in _AUTOMATIC_VALUES and value == _AUTOMATIC_VALUES[key][0]


def get_value_or_base(cfg: CfgNode, key: str) -> Any:
    if key in _AUTOMATIC_VALUES and is_automatic(cfg, key):
        return _AUTOMATIC_VALUES[key][1]
    return lookup(cfg, key)


def apply_base_values(cfg: CfgNode) -> None:
    """Replace the automatic values that the recipe had no input for."""
    update(cfg, {key: get_value_or_base(cfg, key) for key in _AUTOMATIC_VALUES})
