"""Settings that follow from the data."""

import logging
import math
from collections.abc import Collection, Sequence

import numpy as np
from detectron2.config import CfgNode

from detr_d2.checkpoint.weights import Weights
from detr_d2.config.loading import lookup, update
from detr_d2.data.dataset_mapper import inference_resize
from detr_d2.data.datasets.loading import Records
from detr_d2.data.datasets.records import Category
from detr_d2.data.images import read_image
from detr_d2.data.pixel_range import common_pixel_range
from detr_d2.data.tile_grid import uses_tiles
from detr_d2.data.transforms.photometric import canny_thresholds
from detr_d2.errors import UserError, bullet_list
from detr_d2.recipe.small_objects import CELL, objects_at_once

logger = logging.getLogger(__name__)

_SIZE_RANGE = (320, 800)
_LARGEST_DC5 = 400  # above this short side, four times the cells cost more than they bring
_RARE = 0.5  # of the images that the commonest class is in
_SCALES = (0.8, 0.9, 1.0, 1.1)
# Attention between the queries grows with their square, and masks take megabytes an object.
MAX_OBJECTS = {"boxes": 2000, "masks": 500}


def classes_key(cfg: CfgNode) -> str:
    """A meta-architecture of the user's own is taken to be a kind of DETR."""
    kind = cfg.MODEL.META_ARCHITECTURE
    if kind in ("SimCLR", "PanopticFPN", "SemanticSegmentor", "ProposalNetwork"):
        raise UserError(
            f"MODEL.META_ARCHITECTURE is {kind}; this program trains Detr, RetinaNet and "
            "GeneralizedRCNN. SimCLR configs go to pretrain/simclr.py."
        )
    holder = {"RetinaNet": "RETINANET", "GeneralizedRCNN": "ROI_HEADS"}.get(kind, "DETR")
    return f"MODEL.{holder}.NUM_CLASSES"


def plan_classes(cfg: CfgNode, classes: Sequence[Category], check: bool = True) -> None:
    key = classes_key(cfg)
    if check and key in cfg.USER_KEYS and lookup(cfg, key) not in (0, len(classes)):
        raise UserError(
            f"{key} is {lookup(cfg, key)}, but there are {len(classes)} classes (the background is "
            "not one). Leave the key out: it is taken from the data."
        )
    stuff = [index for index, category in enumerate(classes) if not category.is_thing]
    explicit_stuff = list(cfg.MODEL.DETR.STUFF_CLASSES)
    if check and "MODEL.DETR.STUFF_CLASSES" in cfg.USER_KEYS and sorted(explicit_stuff) != stuff:
        raise UserError(
            f"MODEL.DETR.STUFF_CLASSES is {explicit_stuff}, but the data's stuff classes are "
            f"{stuff}. Leave the key out: it is taken from the data."
        )
    update(cfg, {key: len(classes), "MODEL.DETR.STUFF_CLASSES": stuff})


def plan_pixel_range(cfg: CfgNode, records: Records, sources: Sequence[Weights]) -> None:
    """The starting weights' mapping if it suits these images, or else one that does."""
    if "INPUT.PIXEL_RANGE" in cfg.USER_KEYS or not (found := common_pixel_range(records.levels)):
        return
    cfg.INPUT.PIXEL_RANGE = found
    if inherited := sources and sources[0].facts.get("INPUT.PIXEL_RANGE"):
        slack = (found[1] - found[0]) / 4
        if cfg.MODEL.DETR.FROZEN_WEIGHTS or np.allclose(inherited, found, rtol=0, atol=slack):
            cfg.INPUT.PIXEL_RANGE = tuple(inherited)
    logger.info("In images of over 8 bits, %g is black and %g is white.", *cfg.INPUT.PIXEL_RANGE)


def plan_repeats(cfg: CfgNode, records: Records) -> None:
    """A class is rare beside the commonest one, so that a balanced set is sampled evenly."""
    loader = cfg.DATALOADER
    if loader.SAMPLER_TRAIN != "RepeatFactorTrainingSampler" or loader.REPEAT_THRESHOLD:
        return
    images = np.repeat(np.arange(len(records)), records.counts)
    images_by_class = np.bincount(np.unique([records.labels, images], axis=1)[0])
    loader.REPEAT_THRESHOLD = round(_RARE * float(images_by_class.max()) / len(records), 4)


def is_query_count_fixed(cfg: CfgNode) -> bool:
    """An explicit NUM_OBJECT_QUERIES is exact; an explicit GROW_QUERIES makes it a minimum."""
    may_grow = cfg.MODEL.DETR.GROW_QUERIES and "MODEL.DETR.GROW_QUERIES" in cfg.USER_KEYS
    return "MODEL.DETR.NUM_OBJECT_QUERIES" in cfg.USER_KEYS and not may_grow


def plan_queries(
    cfg: CfgNode, train: Records, tests: Collection[Records], is_resumed: bool = False
) -> None:
    sets = [(records, objects_at_once(cfg, records)) for records in (train, *tests)]

    def crowded(limit: int) -> str:
        lines = [
            f"{records[index]['source']}: {counts[index]} objects"
            for records, counts in sets
            for index in np.flatnonzero(counts > limit).tolist()
        ]
        return bullet_list(lines)

    most = max(int(counts.max()) for _, counts in sets)
    kind = "masks" if cfg.MODEL.MASK_ON else "boxes"
    if most > (limit := MAX_OBJECTS[kind]):
        raise UserError(f"An image may have up to {limit} {kind}. Cut these up:{crowded(limit)}")
    roomy = math.ceil(1.25 * most / 50) * 50
    detr = cfg.MODEL.DETR
    if ".DETR." not in classes_key(cfg):
        is_explicit = "TEST.DETECTIONS_PER_IMAGE" in cfg.USER_KEYS
        if most > cfg.TEST.DETECTIONS_PER_IMAGE and not is_explicit:
            cfg.TEST.DETECTIONS_PER_IMAGE = roomy
    elif most > detr.NUM_OBJECT_QUERIES:
        is_fixed = is_query_count_fixed(cfg) and not is_resumed  # the checkpoint's count decides
        if is_fixed or not detr.GROW_QUERIES or detr.FROZEN_WEIGHTS:
            raise UserError(
                f"{detr.NUM_OBJECT_QUERIES} queries cannot hold these images' objects. Train the "
                f"detector with MODEL.DETR.NUM_OBJECT_QUERIES {roomy}:"
                + crowded(detr.NUM_OBJECT_QUERIES)
            )
        logger.info("An image has %d objects, so there will be %d queries.", most, roomy)
        detr.NUM_OBJECT_QUERIES = roomy


def plan_sizes(cfg: CfgNode, records: Records) -> None:
    """With AUTO_SIZE, the smallest size at which three objects in four span a feature cell."""
    inputs = cfg.INPUT
    short_sides = np.repeat(records.image_sizes.min(1), records.counts)
    tiny, small = np.percentile(np.sqrt(records.box_sizes.prod(1)) / short_sides, [5, 25])
    if inputs.AUTO_SIZE:
        if inputs.MIN_SIZE_TRAIN:
            inputs.MIN_SIZE_TEST = inputs.MIN_SIZE_TEST or max(inputs.MIN_SIZE_TRAIN)
        elif not inputs.MIN_SIZE_TEST:
            inputs.MIN_SIZE_TEST = int(np.clip(CELL * math.ceil(1 / small), *_SIZE_RANGE))
        scaled = {16 * round(scale * inputs.MIN_SIZE_TEST / 16) for scale in _SCALES}
        inputs.MIN_SIZE_TRAIN = inputs.MIN_SIZE_TRAIN or tuple(sorted(scaled))
    if not inputs.MIN_SIZE_TRAIN:
        raise UserError("INPUT.MIN_SIZE_TRAIN is empty. Give sizes, or INPUT.AUTO_SIZE True.")
    detr, side = cfg.MODEL.DETR, inputs.MIN_SIZE_TEST
    free = not detr.FROZEN_WEIGHTS and "MODEL.RESNETS.RES5_DILATION" not in cfg.USER_KEYS
    dilatable = cfg.MODEL.BACKBONE.NAME == "build_resnet_backbone" and cfg.MODEL.RESNETS.DEPTH >= 50
    is_coarse = 0 < side <= _LARGEST_DC5 and tiny * side < CELL and not uses_tiles(cfg)
    if detr.AUTO_DC5 and free and dilatable and is_coarse:
        logger.info("Some objects are smaller than a feature cell, so res5 is dilated (DC5).")
        cfg.MODEL.RESNETS.RES5_DILATION = 2
    if inputs.CANNY.LENGTH and not inputs.CANNY.THRESHOLDS:
        chosen = np.linspace(0, len(records) - 1, min(32, len(records))).astype(int)
        images = (read_image(records[index]["file_name"], inputs.PIXEL_RANGE) for index in chosen)
        resize = inference_resize(cfg)
        inputs.CANNY.THRESHOLDS = canny_thresholds(
            resize.get_transform(i).apply_image(i) for i in images
        )
        logger.info("Canny thresholds from the images: %s.", inputs.CANNY.THRESHOLDS)
