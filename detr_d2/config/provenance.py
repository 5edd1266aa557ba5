"""Converts a config that was built in Python to one that the recipe can resolve."""

from detectron2.config import CfgNode

from detr_d2.config.assignments import get_default_values, get_explicit_values, set_explicit_keys
from detr_d2.config.keys import default_config
from detr_d2.config.loading import add_keys, apply_layer, update
from detr_d2.errors import UserError


def with_user_keys(cfg: CfgNode) -> CfgNode:
    """A copy with `USER_KEYS` set, as if the explicit values had come from a command line."""
    if "USER_KEYS" not in cfg:
        raise UserError("The config lacks our keys. Call detr_d2.add_detr_config(cfg) first.")
    default_values, explicit_values = get_default_values(cfg), get_explicit_values(cfg)
    default_values.pop("MODEL.DEVICE", None)  # Detectron2's default is cuda even without a GPU
    rebuilt = default_config()
    add_keys(rebuilt, default_values | explicit_values)
    update(rebuilt, default_values)
    set_explicit_keys(rebuilt, ())
    apply_layer(rebuilt, explicit_values)
    return rebuilt
