"""A photo's tiles as records of their own, which train, and get labelled, like any image.

Such a record has the tile under `TILE_FIELD`, and its size and labels are the tile's. With None
there, it stands for the whole photo at a tile's size.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.structures import BoxMode

from detr_d2.data import masks
from detr_d2.data.datasets.loading import Records
from detr_d2.data.samplers import TILES_A_DECODING, SampleIndex, class_covering_images
from detr_d2.data.tile_grid import Tile, photo_tiles, tile_side, uses_tiles

AnyRecord = Mapping[str, Any]  # one of ours, or a standard dataset dict

TILE_FIELD = "detr_d2_tile"  # users' own fields share a record with it
ZOOM = 1.3  # training tiles are up to this many times larger or smaller than those of prediction
_ANYWHERE = 0.2  # share of training tiles that are not placed on an object
# A cut object keeps its label with this share of its box in view, or this share of the tile's side.
_VISIBLE_AREA, _VISIBLE_SIDE = 0.3, 1 / 16
_SMALLEST_IN_WHOLE = 8  # pixels, as the model sees them; smaller objects are left to the tiles
_MOST_TILES = 16384


def training_tile(cfg: CfgNode, record: AnyRecord, index: SampleIndex) -> AnyRecord:
    """A random tile, mostly with an object somewhere in it; in some batches, the whole photo."""
    if not uses_tiles(cfg) or TILE_FIELD in record:
        return record
    record = {"annotations": [], **record}  # Detectron2's dicts may lack the key
    boxes, size = corner_boxes(record["annotations"]), np.array([record["width"], record["height"]])
    if np.random.default_rng([index.batch_seed, 1]).random() < cfg.INPUT.TILES.WHOLE_IMAGES:
        return _whole_record(cfg, record, boxes)
    side = max(1, round(tile_side(cfg, *size) * ZOOM ** np.random.uniform(-1, 1)))
    corner = np.random.uniform(-side / 4, size - 3 * side / 4)  # borders are to be seen as often
    if len(boxes) and np.random.rand() >= _ANYWHERE:
        classes = np.array([item["category_id"] for item in record["annotations"]])
        weights = np.bincount(classes)[classes] ** -0.5  # in favour of the photo's rare classes
        box = boxes[np.random.choice(len(boxes), p=weights / weights.sum())]
        corner = (box[:2] + box[2:]) / 2 - side * np.random.rand(2)
    left, top = corner.clip(0, np.maximum(size - side, 0)).round().astype(int).tolist()
    return _tile_record(cfg, record, boxes, Tile(left, top, side))


def labelled_tiles(cfg: CfgNode, records: Records, most: int = _MOST_TILES) -> Records:
    """All that prediction would look at, of as many photos as make about `most` tiles.

    A config without tiles gets `records` back.
    """
    if not uses_tiles(cfg):
        return records
    tiles: list[Any] = []
    images = class_covering_images(records, cfg.SEED, most, len(records.labels)).tolist()
    for image in images or [0]:
        record = records[image]
        tiles += _view_records(cfg, record, _predicted_views(cfg, record))
        if len(tiles) >= most:
            break
    return Records(tiles)


def unlabeled_tiles(cfg: CfgNode, records: Records) -> Records:
    """As many random tiles as the run has room for, spread over many photos.

    A config without tiles gets `records` back.
    """
    if not uses_tiles(cfg):
        return records
    room = cfg.SOLVER.MAX_ITER * cfg.SOLVER.IMS_PER_BATCH
    each, rng = max(TILES_A_DECODING, room // len(records)), np.random.default_rng(cfg.SEED)
    tiles: list[Any] = []
    for image in rng.permutation(len(records)):
        views = _predicted_views(cfg, record := records[int(image)])
        drawn = [views[place] for place in rng.permutation(len(views))[:each]]
        tiles += _view_records(cfg, record, drawn)
        if len(tiles) >= room:
            break
    return Records(tiles)


def corner_boxes(objects: Sequence[AnyRecord]) -> np.ndarray:
    """[objects, 4]"""
    corners = [
        BoxMode.convert(item["bbox"], item.get("bbox_mode", BoxMode.XYXY_ABS), BoxMode.XYXY_ABS)
        for item in objects
    ]
    return np.array(corners, float).reshape(-1, 4)


def _predicted_views(cfg: CfgNode, record: AnyRecord) -> list[Tile | None]:
    """None is the whole photo."""
    whole = [None] if cfg.INPUT.TILES.WHOLE_IMAGES else []
    return [*photo_tiles(cfg, record["height"], record["width"]), *whole]


def _view_records(cfg: CfgNode, record: AnyRecord, views: list[Tile | None]) -> list[AnyRecord]:
    boxes = corner_boxes(record["annotations"])
    return [
        _tile_record(cfg, record, boxes, tile) if tile else _whole_record(cfg, record, boxes)
        for tile in views
    ]


def _whole_record(cfg: CfgNode, record: AnyRecord, boxes: np.ndarray) -> AnyRecord:
    short_side = min(record["height"], record["width"])
    scale = (cfg.INPUT.MIN_SIZE_TEST or short_side) / short_side
    areas = _areas(boxes) * scale**2
    kept = _largest(cfg, areas, areas >= _SMALLEST_IN_WHOLE**2)
    return {**record, TILE_FIELD: None, "annotations": [record["annotations"][i] for i in kept]}


def _tile_record(cfg: CfgNode, record: AnyRecord, boxes: np.ndarray, tile: Tile) -> AnyRecord:
    """Boxes and polygons still reach past the tile; the mapper clips them."""
    x0, y0, x1, y1 = tile.corners(record["height"], record["width"])
    boxes = boxes - [x0, y0, x0, y0]
    visible = boxes.clip(0, [x1 - x0, y1 - y0] * 2)
    is_thick = (visible[:, 2:] - visible[:, :2]).min(1) >= _VISIBLE_SIDE * tile.side
    is_kept = is_thick | (_areas(visible) > _VISIBLE_AREA * _areas(boxes))
    objects = []
    for index in _largest(cfg, _areas(visible), is_kept):
        item = {**record["annotations"][index], "bbox": boxes[index].tolist()}
        item["bbox_mode"] = int(BoxMode.XYXY_ABS)
        shape = item.pop("segmentation", None)
        if cfg.MODEL.MASK_ON and isinstance(shape, dict):
            item["segmentation"] = masks.encode(masks.decode_window(shape, x0, y0, x1, y1))
        elif cfg.MODEL.MASK_ON and shape is not None:
            item["segmentation"] = [np.reshape(points, (-1, 2)) - [x0, y0] for points in shape]
        objects.append(item)
    return {
        **record,
        TILE_FIELD: list(tile),
        "height": y1 - y0,
        "width": x1 - x0,
        "annotations": objects,
    }


def _largest(cfg: CfgNode, areas: np.ndarray, is_kept: np.ndarray) -> list[int]:
    """The indices of the kept objects, of which DETR can hold no more than it has queries."""
    kept = np.flatnonzero(is_kept)
    if cfg.MODEL.META_ARCHITECTURE == "Detr":
        kept = kept[np.argsort(-areas[kept], kind="stable")[: cfg.MODEL.DETR.NUM_OBJECT_QUERIES]]
    return sorted(kept.tolist())


def _areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).prod(1)
