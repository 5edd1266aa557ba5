"""What a file's tensors, under their portable names, show of its model and its classes."""

import re
from typing import Any

from detectron2.data.datasets.builtin_meta import COCO_CATEGORIES
from torch import Tensor

from detr_d2.checkpoint.portable_names import QUERIES, REGION_HEAD
from detr_d2.data.datasets.records import Category

# By the number of blocks in res4, and whether they are bottlenecks.
_DEPTHS = {(2, False): 18, (6, False): 34, (6, True): 50, (23, True): 101, (36, True): 152}


def resnet_facts(tensors: dict[str, Tensor]) -> dict[str, Any]:
    expansion = tensors.get("res2.0.conv3.weight")
    depth = _DEPTHS.get((_count(tensors, r"res4\.(\d+)\."), expansion is not None))
    if depth is None:
        return {}
    width, group_width = tensors["res2.0.conv2.weight"].shape[:2]
    shape = {
        "DEPTH": depth,
        "STEM_OUT_CHANNELS": tensors["res2.0.conv1.weight"].shape[1],
        "RES2_OUT_CHANNELS": width if expansion is None else len(expansion),
    }
    if expansion is not None:
        shape |= {"NUM_GROUPS": width // group_width, "WIDTH_PER_GROUP": group_width}
    return {f"MODEL.RESNETS.{key}": value for key, value in shape.items()}


def detr_facts(tensors: dict[str, Tensor]) -> dict[str, Any]:
    queries, width = tensors[QUERIES].shape
    has_learned_positions = "network.position.row_embed.weight" in tensors
    shape = {
        "NUM_OBJECT_QUERIES": queries,
        "HIDDEN_DIM": width,
        "ENC_LAYERS": _count(tensors, r"network\.transformer\.encoder\.(\d+)\."),
        "DEC_LAYERS": _count(tensors, r"network\.transformer\.decoder\.(\d+)\."),
        "DIM_FEEDFORWARD": len(tensors["network.transformer.decoder.0.linear1.weight"]),
        "PRE_NORM": "network.transformer.encoder_norm.weight" in tensors,
        "POSITION_EMBEDDING": "learned" if has_learned_positions else "sine",
        "CLASS_LOSS": "softmax",
        "MASK_BOX_PRIOR": "network.mask_head.priors.0.weight" in tensors,
        "REGION_HEAD": REGION_HEAD in tensors,
    }
    return {f"MODEL.DETR.{key}": value for key, value in shape.items()} | {
        "MODEL.META_ARCHITECTURE": "Detr",
        "MODEL.MASK_ON": any(name.startswith("network.mask_head.") for name in tensors),
    }


def head_facts(tensors: dict[str, Tensor]) -> dict[str, bool]:
    """Also for our own files, as the older ones do not say that they lack these heads."""
    return {
        "MODEL.DETR.BOX_REFINER": "network.box_refiner.votes.weight" in tensors,
        "MODEL.DETR.CROP_MASK_HEAD": "network.mask_head.coarse.weight" in tensors,
    }


def coco_classes(count: int, panoptic: bool) -> list[Category] | None:
    """The classes of the published models that have this many, if any has."""
    coco = {c["id"]: Category(c["id"], c["name"], bool(c["isthing"])) for c in COCO_CATEGORIES}
    if panoptic or count == 91:  # the official models have a row for every COCO id
        return [coco.get(index, Category(index, "N/A")) for index in range(count)]
    if count == 80:  # the wrapper's have no gaps
        return [category for category in coco.values() if category.is_thing]
    return None


def _count(tensors: dict[str, Tensor], pattern: str) -> int:
    return len({match[1] for name in tensors if (match := re.match(pattern, name))})
