"""The config takes from the weights what a user would otherwise have to remember."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from detectron2.config import CfgNode

from detr_d2.checkpoint.convert.architecture import head_facts
from detr_d2.checkpoint.description import CONVENTIONS
from detr_d2.checkpoint.portable_names import CLASS_HEAD, is_resnet
from detr_d2.checkpoint.pruning import pruned
from detr_d2.checkpoint.weights import Weights, read_weights
from detr_d2.config.keys import default_config
from detr_d2.config.layers import flatten
from detr_d2.config.loading import add_keys, lookup, update
from detr_d2.data.datasets.classes import match_classes
from detr_d2.data.datasets.records import Category
from detr_d2.errors import UserError
from detr_d2.recipe.from_data import is_query_count_fixed

logger = logging.getLogger(__name__)

_RESNET = "DEPTH NUM_GROUPS WIDTH_PER_GROUP STEM_OUT_CHANNELS RES2_OUT_CHANNELS"
_DETR = """HIDDEN_DIM NHEADS DIM_FEEDFORWARD ENC_LAYERS DEC_LAYERS RESNET_BLOCKS PRE_NORM
    POSITION_EMBEDDING"""
_RESNET_SHAPE = tuple(f"MODEL.RESNETS.{key}" for key in _RESNET.split())
_DETR_SHAPE = tuple(f"MODEL.DETR.{key}" for key in _DETR.split())
# These may differ from the file's on purpose.
_DETR_CHOICES = ("MODEL.DETR.NUM_OBJECT_QUERIES", "MODEL.RESNETS.RES5_DILATION")
_IN_THE_TENSORS = tuple(
    f"MODEL.DETR.{key}"
    for key in "NUM_OBJECT_QUERIES REGION_HEAD BOX_REFINER MASK_BOX_PRIOR CROP_MASK_HEAD".split()
)
_USAGE = (
    "INPUT.MIN_",
    "INPUT.MAX_",
    "TEST.",
    "MODEL.MASK_THRESHOLD",
    "MODEL.DETR.SCORE_",
    "MODEL.DETR.PANOPTIC_",
)


def read_sources(cfg: CfgNode, downloads: bool = True) -> list[Weights]:
    """The starting weights, in order of precedence."""
    names = [cfg.MODEL.DETR.FROZEN_WEIGHTS, cfg.MODEL.WEIGHTS, cfg.MODEL.BASE_WEIGHTS]
    sources: list[Weights] = []
    for name in dict.fromkeys(filter(None, names)):
        # A whole detector leaves nothing for the base to fill, so that need not be downloaded.
        is_spare = name == cfg.MODEL.BASE_WEIGHTS and any(one.is_whole_detr for one in sources)
        if not is_spare and (downloads or "://" not in name):
            sources.append(read_weights(name))
    prunes = cfg.MODEL.DETR.PRUNE_WEIGHTS and cfg.MODEL.META_ARCHITECTURE == "Detr"
    return [pruned(weights, cfg) for weights in sources] if prunes else sources


def classes_of(weights: Weights) -> list[Category]:
    count = len(weights.tensors.get(CLASS_HEAD, ())) - 1
    return weights.classes or [Category(index, f"class {index}") for index in range(count)]


def check_frozen(detector: Weights, classes: Sequence[Category]) -> None:
    if not detector.is_whole_detr or None in match_classes(classes, detector.classes or classes):
        raise UserError(
            f"MODEL.DETR.FROZEN_WEIGHTS must be a detector of these classes, and "
            f"{detector.name} is not. Train the boxes first, or give it as MODEL.WEIGHTS to train "
            "boxes and masks jointly."
        )


def adopt_for_training(cfg: CfgNode, sources: Sequence[Weights]) -> None:
    """Conventions follow the file that has the backbone, and shapes follow wherever the config
    leaves them at their defaults."""
    defaults, given = default_config(), cfg.USER_KEYS
    backbone = next((w for w in sources if any(map(is_resnet, w.tensors))), None)
    is_detr = cfg.MODEL.META_ARCHITECTURE == "Detr"
    detector = next((w for w in sources if w.is_detr and is_detr), None)
    if backbone and detector:
        _warn_of_unrelated_backbone(backbone, detector)
    if backbone and backbone.is_native and not backbone.guesses:
        logger.warning(
            "%s does not record how it was trained. Make sure that these fit it: %s.",
            *(backbone.name, ", ".join(f"{key} {lookup(cfg, key)}" for key in CONVENTIONS)),
        )
    wanted = [(backbone, key) for key in CONVENTIONS + _RESNET_SHAPE]
    wanted += [(detector, key) for key in _DETR_SHAPE + _DETR_CHOICES]
    if backbone and backbone.facts.get("MODEL.RESNETS.NORM") == "GN":
        wanted.append((backbone, "MODEL.RESNETS.NORM"))
    if cfg.MODEL.MASK_ON:
        segmenter = next((w for w in sources if w.is_detr and w.facts["MODEL.MASK_ON"]), None)
        wanted.append((segmenter, "MODEL.DETR.MASK_BOX_PRIOR"))
        if "MODEL.DETR.CROP_MASK_HEAD" not in given:  # the other kind of head would start fresh
            wanted.append((segmenter, "MODEL.DETR.CROP_MASK_HEAD"))
    if cfg.MODEL.DETR.FROZEN_WEIGHTS:  # its scores mean what they were trained to mean
        score_keys = "CLASS_LOSS", "REGION_HEAD", "BOX_REFINER", "NOVELTY_FILTER"
        wanted += [(detector, f"MODEL.DETR.{key}") for key in score_keys]
        if cfg.INPUT.AUTO_SIZE and not cfg.INPUT.MIN_SIZE_TRAIN and not cfg.INPUT.MIN_SIZE_TEST:
            wanted.append((detector, "INPUT.MIN_SIZE_TEST"))  # it cannot adapt to another
    elif detector and detector.facts["MODEL.DETR.REGION_HEAD"]:  # its class head relies on it
        wanted.append((detector, "MODEL.DETR.REGION_HEAD"))
    for source, key in wanted:
        if source is None or key not in (known := _known(cfg, source)):
            continue
        if _same(known[key], lookup(cfg, key)):
            continue
        shape = key in _RESNET_SHAPE + _DETR_SHAPE + _DETR_CHOICES
        if key not in given and (not shape or _same(lookup(cfg, key), lookup(defaults, key))):
            _take(cfg, source, {key: known[key]})
        elif key in source.facts and key not in _DETR_CHOICES:
            raise _contradiction(cfg, source, key)


def adopt_for_inference(cfg: CfgNode, source: Weights) -> None:
    """The model is the file's, but for the user's own values and the config's choices of usage."""
    known, given = _known(cfg, source), set(cfg.USER_KEYS)
    if not is_query_count_fixed(cfg):
        given.discard("MODEL.DETR.NUM_OBJECT_QUERIES")
    add_keys(cfg, known)  # the user's own, and those of another build of Detectron2
    fixed_keys = [key for key in CONVENTIONS + _RESNET_SHAPE + _DETR_SHAPE if key in source.facts]
    fixed_keys += [key for key in _IN_THE_TENSORS if key in known]
    for key in fixed_keys:
        if key in given and not _same(known[key], lookup(cfg, key)):
            raise _contradiction(cfg, source, key)
    if cfg.MODEL.MASK_ON:  # asking for masks of a box model must fail, not fall back
        known.pop("MODEL.MASK_ON", None)
    if "MODEL.MASK_ON" in given and not cfg.MODEL.MASK_ON:
        known.pop("MODEL.PANOPTIC_ON", None)
    defaults = dict(flatten(default_config()))
    chosen = {
        k for k in known if k.startswith(_USAGE) and lookup(cfg, k) not in (0, defaults.get(k))
    }
    update(cfg, {key: value for key, value in known.items() if key not in {*given, *chosen}})


def _known(cfg: CfgNode, source: Weights) -> dict[str, Any]:
    stock = cfg.MODEL.META_ARCHITECTURE not in ("Detr", "SimCLR")
    heads = {"MODEL.DETR.RESNET_BLOCKS": ()} | head_facts(source.tensors) if source.is_detr else {}
    return ({} if stock and source.is_native else source.guesses) | heads | source.facts


def _warn_of_unrelated_backbone(backbone: Weights, detector: Weights) -> None:
    new, old = (source.tensors.get("stem.conv1.weight") for source in (backbone, detector))
    if new is None or old is None or new.shape != old.shape or (new - old).norm() < old.norm() / 2:
        return
    logger.warning(
        "The backbone in %s does not descend from the one that the transformer in %s was trained "
        "on. Expect a much slower start than with the default SimCLR config, or with none.",
        *(backbone.name, detector.name),
    )


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, list | tuple):
        return len(first) == len(second) and np.allclose(first, second, atol=1e-3)
    return bool(first == second)


def _take(cfg: CfgNode, source: Weights, values: dict[str, Any]) -> None:
    update(cfg, values)
    for key, value in values.items():
        is_guess = key in source.guesses and key not in source.facts
        basis = "as is usual for a file like" if is_guess else "as in"
        logger.info("%s is %s, %s %s.", key, value, basis, source.name)


def _contradiction(cfg: CfgNode, source: Weights, key: str) -> UserError:
    trained_value = _known(cfg, source)[key]
    return UserError(
        f"{key} is {lookup(cfg, key)}, but {source.name} was trained with {trained_value}. "
        "Leave the key out, or choose other weights."
    )
