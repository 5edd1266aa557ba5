"""Config, data and weights in; a checked and frozen config out. Only this package writes to one.

The recipe replaces automatic values and defaults, but no value of a key in `cfg.USER_KEYS`.
"""

import logging
import secrets
from dataclasses import dataclass, field
from typing import Literal

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm

from detr_d2.checkpoint.weights import Weights, read_weights
from detr_d2.config.automatic import apply_base_values, is_automatic
from detr_d2.config.constraints import check_config
from detr_d2.config.loading import update
from detr_d2.config.provenance import with_user_keys
from detr_d2.data.datasets.loading import Data
from detr_d2.data.unlabeled import Unlabeled, find_unlabeled
from detr_d2.device import choose_device, usable_cores
from detr_d2.errors import UserError
from detr_d2.recipe import (
    datasets,
    from_data,
    from_weights,
    hardware,
    schedule,
    simclr,
    small_objects,
    task,
    teacher,
)

logger = logging.getLogger(__name__)

Purpose = Literal["train", "pretrain", "evaluate", "predict", "check"]

# A resumed run keeps these as they were first resolved, on whatever device and images it goes on.
_KEPT_ON_RESUME = """SEED SOLVER.IMS_PER_BATCH SOLVER.ITER_RANGE SELF_TRAINING.SHARE
    INPUT.MIN_SIZE_TRAIN INPUT.TILES.SIDE INPUT.TILES.OVERLAP INPUT.TILES.WHOLE_IMAGES
    INPUT.MIN_SIZE_TEST INPUT.PIXEL_RANGE INPUT.CANNY.THRESHOLDS MODEL.RESNETS.RES5_DILATION
    MODEL.DETR.NUM_OBJECT_QUERIES SELF_TRAINING.START DATALOADER.SAMPLER_TRAIN
    DATALOADER.REPEAT_THRESHOLD SOLVER.BASE_LR TEST.PRECISION MODEL.DETR.NOVELTY_FILTER""".split()


@dataclass
class Resolved:
    """The config, with what had to be read to resolve it."""

    cfg: CfgNode
    sources: list[Weights]  # the starting weights, in order of precedence
    data: Data = field(default_factory=lambda: Data([]))
    unlabeled: Unlabeled | None = None


def resolve(cfg: CfgNode, purpose: Purpose, weights: Weights | None = None) -> Resolved:
    """`cfg` stays as it is. `weights` are the checkpoint to resume from, or the model to use.

    The sets that the result's DATASETS name are in Detectron2's catalogs.
    """
    cfg = with_user_keys(cfg)
    _normalise(cfg)
    check_config(cfg)
    if purpose == "pretrain":
        resolved = _for_pretraining(cfg, weights)
    elif purpose in ("train", "check"):
        resolved = _for_training(cfg, weights, downloads=purpose == "train")
    else:
        resolved = _for_inference(cfg, weights or _model_to_use(cfg), purpose == "evaluate")
    apply_base_values(cfg)
    cfg.DATASETS.SOURCES, cfg.USER_KEYS, cfg.RESOLVED = (), (), True
    check_config(cfg)
    cfg.freeze()
    return resolved


def as_resolved(cfg: CfgNode, purpose: Purpose | None = None) -> CfgNode:
    """For code that may get either kind. A detector in MODEL.WEIGHTS is taken to be for use."""
    if cfg.get("RESOLVED"):
        return cfg
    if purpose is None and cfg.MODEL.WEIGHTS:
        weights = read_weights(cfg.MODEL.WEIGHTS)
        if weights.description.get("classes"):
            return resolve(cfg, "evaluate" if cfg.DATASETS.TEST else "predict", weights).cfg
    return resolve(cfg, purpose or "train").cfg


def with_output_dir(cfg: CfgNode, folder: object) -> CfgNode:
    moved = cfg.clone()
    moved.defrost()
    moved.OUTPUT_DIR = str(folder)
    moved.freeze()
    return moved


def _normalise(cfg: CfgNode) -> None:
    cfg.MODEL.DEVICE = choose_device(cfg.MODEL.DEVICE)
    if "MODEL.MASK_ON" in cfg.USER_KEYS and "MODEL.PANOPTIC_ON" not in cfg.USER_KEYS:
        cfg.MODEL.PANOPTIC_ON &= cfg.MODEL.MASK_ON
    cfg.MODEL.MASK_ON |= cfg.MODEL.PANOPTIC_ON
    cfg.SOLVER.OPTIMIZER = cfg.SOLVER.OPTIMIZER.upper()
    if cfg.DATALOADER.NUM_WORKERS == -1:
        if cfg.MODEL.DEVICE == "cpu":  # there, workers take cores from the model
            cfg.DATALOADER.NUM_WORKERS = min(4, usable_cores() // 8)
        else:
            spare_cores = usable_cores() // torch.cuda.device_count() - 1
            cfg.DATALOADER.NUM_WORKERS = min(12, max(1, spare_cores))
    cfg.USER_KEYS = tuple(key for key in cfg.USER_KEYS if not is_automatic(cfg, key))
    cfg.MODEL.RESNETS.RES5_DILATION = cfg.MODEL.RESNETS.RES5_DILATION or 1


def _for_training(cfg: CfgNode, resumed: Weights | None, downloads: bool) -> Resolved:
    from_data.classes_key(cfg)
    task.follow_task(cfg, resumed)
    _keep_earlier_choices(cfg, resumed)
    splits = datasets.choose_splits(cfg)  # a wrong path is heard of before any download
    sources = [resumed] if resumed else from_weights.read_sources(cfg, downloads)
    data = datasets.load_for_training(cfg, splits, sources, resumed, with_test_split=not downloads)
    assert data.train is not None
    unlabeled = datasets.load_unlabeled(cfg, data, splits.get("test", []))
    tests = [records for name, records in data.tests.items() if name not in splits.get("test", [])]
    from_data.plan_classes(cfg, data.classes)
    from_weights.adopt_for_training(cfg, sources)
    from_data.plan_repeats(cfg, data.train)
    small_objects.plan_tiles(cfg, data.train, tests, sources)
    from_data.plan_queries(cfg, data.train, tests, is_resumed=bool(resumed))
    from_data.plan_pixel_range(cfg, data.train, sources)
    from_data.plan_sizes(cfg, data.train)
    hardware.plan_precision(cfg)
    hardware.plan_batch(cfg, data.train)
    schedule.check_batch(cfg)
    stretch = schedule.plan_self_training(
        cfg, len(data.train), len(unlabeled.paths) if unlabeled else 0
    )
    schedule.plan_length(cfg, len(data.train), stretch)
    small_objects.plan_evaluations(cfg, tests)
    teacher.plan_for_training(cfg, sources, bool(unlabeled), downloads)
    sizes = cfg.INPUT.MIN_SIZE_TRAIN, cfg.INPUT.MIN_SIZE_TEST
    logger.info("%d classes. Short sides: %s in training, %d after it.", len(data.classes), *sizes)
    if cfg.MODEL.DETR.FROZEN_WEIGHTS and downloads and not resumed:
        from_weights.check_frozen(sources[0], data.classes)
    return Resolved(cfg, sources, data, unlabeled)


def _for_pretraining(cfg: CfgNode, resumed: Weights | None) -> Resolved:
    simclr.plan_architecture(cfg, resumed)
    _keep_earlier_choices(cfg, resumed)
    photos = find_unlabeled(cfg.DATASETS.UNLABELED)
    logger.info("%d images in %s.", len(photos.paths), ", ".join(cfg.DATASETS.UNLABELED))
    datasets.register_photos(cfg, photos)
    if not (resumed and resumed.training):
        simclr.plan_batch(cfg, len(photos.paths))
    schedule.check_batch(cfg)
    schedule.plan_length(cfg, len(photos.paths))
    sources = [resumed] if resumed else from_weights.read_sources(cfg)
    from_weights.adopt_for_training(cfg, sources)
    from_data.plan_pixel_range(cfg, photos.records, sources)
    simclr.check_start(cfg, sources)
    teacher.plan_for_pretraining(cfg, sources)
    return Resolved(cfg, sources, Data([], seen=datasets.seen_by(sources)), photos)


def _for_inference(cfg: CfgNode, weights: Weights, with_data: bool) -> Resolved:
    if weights.facts.get("MODEL.META_ARCHITECTURE") == "SimCLR":
        raise UserError(f"{weights.name} is a pretrained backbone. Train a detector from it first.")
    from_weights.adopt_for_inference(cfg, weights)
    if cfg.INPUT.AUTO_SIZE and not cfg.INPUT.MIN_SIZE_TEST:
        cfg.INPUT.MIN_SIZE_TEST = 800  # published models were trained for it
    if not with_data:
        data = Data(from_weights.classes_of(weights))
    else:
        data = datasets.load_for_evaluation(cfg, weights)
        most = max(small_objects.objects_at_once(cfg, one).max() for one in data.tests.values())
        if cfg.MODEL.META_ARCHITECTURE == "Detr" and most > cfg.MODEL.DETR.NUM_OBJECT_QUERIES:
            logger.warning("An image has %d objects, more than this model has queries.", most)
    # A count in the config is of the data's classes, and the model may know more.
    from_data.plan_classes(cfg, data.classes, check=not weights.classes)
    return Resolved(cfg, [weights], data)


def _model_to_use(cfg: CfgNode) -> Weights:
    base = cfg.MODEL.BASE_WEIGHTS if "MODEL.BASE_WEIGHTS" in cfg.USER_KEYS else ""
    if not (name := cfg.MODEL.WEIGHTS or base):
        raise UserError("Evaluation needs the model to evaluate. Give MODEL.WEIGHTS FILE.")
    return read_weights(name)


def _keep_earlier_choices(cfg: CfgNode, resumed: Weights | None) -> None:
    if resumed and resumed.training:
        before = {"INPUT.TILES.SIDE": 0.0} | resumed.training["config"]  # format 1 has no tiles
        kept = (key for key in _KEPT_ON_RESUME if key in before and key not in cfg.USER_KEYS)
        settled = {key: before[key] for key in kept}
        update(cfg, settled)
        cfg.USER_KEYS += tuple(settled)
    if cfg.SEED < 0:
        cfg.SEED = comm.all_gather(secrets.randbelow(2**31))[0]
