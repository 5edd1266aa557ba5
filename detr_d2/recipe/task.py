"""The fine-tuning recipe follows the task, whether a config's name or a key asks for it."""

from functools import cache
from typing import Any

from detectron2.config import CfgNode

from detr_d2.checkpoint.convert.architecture import head_facts
from detr_d2.checkpoint.weights import Weights
from detr_d2.config.layers import SHIPPED, flatten
from detr_d2.config.loading import load_config, update

_RECIPES = ("detr_r50_finetune", "detr_r50_masks_finetune", "detr_r50_panoptic_finetune")
_FOLLOWS = "MODEL.DETR.FOLLOW_TASK"


def follow_task(cfg: CfgNode, resumed: Weights | None) -> None:
    """Where the three recipes differ, what the user left open is as the task's recipe has it."""
    if not cfg.MODEL.DETR.FOLLOW_TASK:
        return
    boxes, masks, panoptic = map(_read_recipe, _RECIPES)
    recipe = panoptic if cfg.MODEL.PANOPTIC_ON else masks if cfg.MODEL.MASK_ON else boxes
    chosen = {
        key: value
        for key, value in recipe.items()
        if not boxes[key] == masks[key] == panoptic[key] and not key.endswith("_ON")
    }
    if resumed and resumed.training and not resumed.training["config"].get(_FOLLOWS):
        # It began under an older recipe, and keeps to that.
        chosen = {_FOLLOWS: False, **head_facts(resumed.tensors)}
    update(cfg, {key: value for key, value in chosen.items() if key not in cfg.USER_KEYS})


@cache
def _read_recipe(name: str) -> dict[str, Any]:
    return dict(flatten(load_config(SHIPPED / f"{name}.yaml")))
