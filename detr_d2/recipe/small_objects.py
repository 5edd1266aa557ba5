"""Tiles, for objects that are too small or too many for a whole image at any affordable size."""

import logging
import math
from collections.abc import Collection, Sequence

import numpy as np
from detectron2.config import CfgNode

from detr_d2.checkpoint.weights import Weights
from detr_d2.config.automatic import get_value_or_base, is_automatic
from detr_d2.config.loading import update
from detr_d2.data.datasets.loading import Records
from detr_d2.data.tile_grid import MAX_TILES, count_views, tile_side, uses_tiles
from detr_d2.data.tile_records import ZOOM, corner_boxes
from detr_d2.errors import UserError

logger = logging.getLogger(__name__)

CELL = 32  # pixels that one feature of res5 stands for
_TILE_SIZE = 320  # as the model sees it
_AFFORDABLE, _LARGEST = 512, 800  # short sides of whole images
_ENLARGEMENT, _SEEN_RANGE = 2, (32, 56)  # of a small object, and its size then, in pixels
_CROWD = 300  # objects in an image, from which tiles do better than more queries
_OVERLAP_RANGE = (0.1, 0.25)
_LARGE_SHARE = 0.05  # of a class's objects; if so many outgrow a tile, whole images are needed
_VALIDATION_SHARE = 0.5  # tiles that validation looks at in a run, for each one that is trained on


def plan_tiles(
    cfg: CfgNode, train: Records, tests: Collection[Records], sources: Sequence[Weights]
) -> None:
    """Before the sizes and queries are planned, which are then a tile's."""
    inputs = cfg.INPUT
    tiles, size = inputs.TILES, inputs.MIN_SIZE_TEST or max(inputs.MIN_SIZE_TRAIN, default=0)
    if tiles.SIDE < 0 and cfg.MODEL.DETR.FROZEN_WEIGHTS:  # it cannot adapt to other tiles
        facts = sources[0].facts if sources else {}
        tile_keys = (key for key in facts if key.startswith("INPUT.TILES."))
        update(cfg, {key: facts[key] for key in tile_keys if is_automatic(cfg, key)})
    elif tiles.SIDE < 0 and inputs.AUTO_SIZE and _needs_tiles(cfg, train, size):
        size = size or _TILE_SIZE
        tiles.SIDE = _choose_side(cfg, train, size)
    if not uses_tiles(cfg):
        tiles.SIDE = 0.0
        return
    if cfg.MODEL.PANOPTIC_ON:
        raise UserError("Stuff has no edges to merge tiles at. Leave out INPUT.TILES.SIDE.")
    if inputs.AUTO_SIZE:  # one size, as the sides of the tiles vary instead
        inputs.MIN_SIZE_TEST = size or _choose_size(cfg, train)
        inputs.MIN_SIZE_TRAIN = inputs.MIN_SIZE_TRAIN or (inputs.MIN_SIZE_TEST,)
    if "INPUT.MOSAIC.PROB" not in cfg.USER_KEYS:  # it would shrink the objects again
        inputs.MOSAIC.PROB = 0.0
    extents = train.box_sizes.max(1) / _sides(cfg, train).repeat(train.counts)
    if is_automatic(
        cfg, "INPUT.TILES.OVERLAP"
    ):  # the merge joins the few that are in no tile whole
        tiles.OVERLAP = round(float(np.clip(1.25 * np.percentile(extents, 75), *_OVERLAP_RANGE)), 2)
    large_shares = np.bincount(train.labels, extents > 1) / np.bincount(train.labels).clip(1)
    if is_automatic(cfg, "INPUT.TILES.WHOLE_IMAGES") and large_shares.max() < _LARGE_SHARE:
        tiles.WHOLE_IMAGES = 0.0
    tiles.WHOLE_IMAGES = get_value_or_base(cfg, "INPUT.TILES.WHOLE_IMAGES")
    for records in (train, *tests):
        count_views(cfg, records.image_sizes)  # refuses a photo that makes too many
    logger.info("The model sees %s. INPUT.TILES.SIDE 0 turns that off.", describe_tiles(cfg))


def plan_evaluations(cfg: CfgNode, tests: Collection[Records]) -> None:
    """After the length is planned. A photo is many tiles, so validation could outlast training."""
    is_fixed = not is_automatic(cfg, "TEST.EVALUATIONS") or "TEST.EVAL_PERIOD" in cfg.USER_KEYS
    if is_fixed or not (uses_tiles(cfg) and tests):
        return
    trained = cfg.SOLVER.MAX_ITER * cfg.SOLVER.IMS_PER_BATCH
    validated = sum(count_views(cfg, records.image_sizes) for records in tests)
    affordable = _VALIDATION_SHARE * trained / validated
    cfg.TEST.EVALUATIONS = int(np.clip(affordable, 1, get_value_or_base(cfg, "TEST.EVALUATIONS")))
    cfg.TEST.EVAL_PERIOD = math.ceil(cfg.SOLVER.MAX_ITER / cfg.TEST.EVALUATIONS)


def describe_tiles(cfg: CfgNode) -> str:
    tiles = cfg.INPUT.TILES
    side = f"{tiles.SIDE:.0f} px" if tiles.SIDE > 1 else f"{tiles.SIDE:.0%} of the short side"
    return f"tiles of {side}{' and whole images' if tiles.WHOLE_IMAGES else ''}"


def objects_at_once(cfg: CfgNode, records: Records) -> np.ndarray:
    """[images]: the most objects that the model sees together, in the image or in a tile of it."""
    if not uses_tiles(cfg):
        return records.counts
    return _busiest_tiles(records, _sides(cfg, records), cfg.MODEL.DETR.NUM_OBJECT_QUERIES)


def _needs_tiles(cfg: CfgNode, records: Records, given_size: int) -> bool:
    """A set with as many large objects as small ones is better off whole, unless those are tiny."""
    small, median = np.percentile(_object_sizes(records) / _short_sides(records), [25, 50])
    is_small = median * _AFFORDABLE < CELL or small * _LARGEST < CELL / 2
    is_crowded = records.counts.max() > _CROWD
    # A size that the user gave is one of whole images, as long as that can work.
    suits_given_size = median * given_size >= CELL / 2
    return bool(is_small or is_crowded) and not (suits_given_size or cfg.MODEL.PANOPTIC_ON)


def _choose_side(cfg: CfgNode, records: Records, size: int) -> float:
    """In pixels, unless the objects' sizes clearly follow those of their photos."""
    sizes, short_sides = _object_sizes(records), _short_sides(records)
    is_relative = np.log(sizes / short_sides).std() < np.log(sizes).std() - 0.05
    # Enlarging adds cells and no detail, and prediction pays for its square.
    as_seen = np.clip(_ENLARGEMENT * np.percentile(sizes, 25), *_SEEN_RANGE)
    units = short_sides if is_relative else 1
    side = float(np.percentile(sizes / units, 25) * size / as_seen)

    image_units = records.image_sizes.min(1) if is_relative else np.ones(len(records))
    queries = cfg.MODEL.DETR.NUM_OBJECT_QUERIES
    busiest = _busiest_tiles(records, side * image_units, queries).max()
    # Tiles shrink until the queries have room to spare; past half the side, the queries grow.
    side *= float(np.clip(math.sqrt(queries / (1.5 * busiest)), 0.5, 1))
    # Objects of a pixel or two must not ask for more tiles than prediction takes.
    largest_area = float((records.image_sizes.prod(1) / image_units**2).max())
    side = max(side, 2 * math.sqrt(largest_area / MAX_TILES))
    return round(min(side, 1.0), 3) if is_relative else float(max(round(side), CELL))


def _choose_size(cfg: CfgNode, records: Records) -> int:
    """For the user's tiles: the smallest at which three objects in four span a cell."""
    small = np.percentile(_object_sizes(records) / _sides(cfg, records).repeat(records.counts), 25)
    return int(np.clip(CELL * math.ceil(1 / small), _TILE_SIZE, _LARGEST))


def _busiest_tiles(records: Records, sides: np.ndarray, enough: int) -> np.ndarray:
    """About the most objects in a training tile of each image, where that may be over `enough`."""
    counts = records.counts.copy()
    for image in np.flatnonzero(counts > enough).tolist():
        objects = [item for item in records[image]["annotations"] if not item["iscrowd"]]
        boxes = corner_boxes(objects)
        # Of squares with half a tile's side, two by two make a tile.
        places = ((boxes[:, :2] + boxes[:, 2:]) / (ZOOM * sides[image])).astype(int)
        in_tiles = np.concatenate([places + step for step in np.ndindex(2, 2)])
        counts[image] = np.unique(in_tiles, axis=0, return_counts=True)[1].max()
    return counts


def _sides(cfg: CfgNode, records: Records) -> np.ndarray:
    """[images]"""
    return np.array([tile_side(cfg, *size) for size in records.image_sizes.tolist()])


def _object_sizes(records: Records) -> np.ndarray:
    return np.sqrt(records.box_sizes.prod(1))


def _short_sides(records: Records) -> np.ndarray:
    """[objects]: that of each one's image."""
    return records.image_sizes.min(1).repeat(records.counts)
