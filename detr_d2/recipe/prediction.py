"""`Predictor`'s options as config values."""

from collections.abc import Mapping
from typing import Any

from detr_d2.checkpoint.weights import Weights
from detr_d2.config.keys import default_config
from detr_d2.config.layers import flatten
from detr_d2.config.loading import add_keys, apply_layer
from detr_d2.recipe.resolve import Resolved, resolve

_THRESHOLD_KEYS = """MODEL.DETR.SCORE_THRESHOLD MODEL.DETR.PANOPTIC_THRESHOLD
    MODEL.ROI_HEADS.SCORE_THRESH_TEST MODEL.RETINANET.SCORE_THRESH_TEST""".split()


def default_threshold(weights: Weights) -> float:
    """A raw score."""
    known = dict(flatten(default_config())) | weights.guesses | weights.facts
    if known["MODEL.PANOPTIC_ON"]:
        return known["MODEL.DETR.PANOPTIC_THRESHOLD"]
    return weights.operating_point.raw_threshold


def resolve_for_prediction(
    weights: Weights, threshold: float, size: int | None, values: Mapping[str, Any]
) -> Resolved:
    cfg = default_config()
    add_keys(cfg, weights.facts)
    own: dict[str, Any] = dict.fromkeys(_THRESHOLD_KEYS, threshold)
    if size:
        longest = weights.facts.get("INPUT.MAX_SIZE_TEST", cfg.INPUT.MAX_SIZE_TEST)
        own |= {"INPUT.MIN_SIZE_TEST": size, "INPUT.MAX_SIZE_TEST": max(longest, size * 5 // 3)}
    apply_layer(cfg, own | dict(values))
    return resolve(cfg, "predict", weights)
