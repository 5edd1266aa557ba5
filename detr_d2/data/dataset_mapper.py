"""From a dataset dict to a Detectron2 model's input: one mapper for boxes, masks and panoptic."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import transforms as T
from detectron2.structures import BitMasks, Boxes, BoxMode, Instances
from torch import Tensor

from detr_d2.data import masks
from detr_d2.data.datasets.records import Record
from detr_d2.data.images import read_image
from detr_d2.data.photo_cache import read_part
from detr_d2.data.samplers import SampleIndex
from detr_d2.data.tile_grid import Tile, photo_tiles
from detr_d2.data.tile_records import TILE_FIELD, corner_boxes, training_tile
from detr_d2.data.transforms.augmentation import (
    mosaic_size,
    piece_augmentations,
    training_augmentations,
)
from detr_d2.data.transforms.geometric import ResizeTile
from detr_d2.data.transforms.mosaic import assemble, quarters

Sample = dict[str, Any]

_SLIVER = 0.1  # a mosaic cuts through many objects; the paper's crops keep every remnant


class DetrDatasetMapper:
    """From a standard dataset dict to a sample, for our loaders or for Detectron2's.

    Our training loader adds two keys to the dict. By `sample_index`, the images of a batch share
    their scale and phases of the run are known. `mosaic_partners` asks for a mosaic. If the
    config has tiles, a training sample is a random one, and a test sample holds all as `tiles`.

    Args:
        cfg: a resolved config.
        is_train: augment, and give `instances`.
        augmentations: Detectron2 augmentations of RGB images, in place of the recipe's.
        extra_augmentations: more of them, applied last.
    """

    def __init__(
        self,
        cfg: CfgNode,
        is_train: bool = True,
        *,
        augmentations: Sequence[T.Augmentation] | None = None,
        extra_augmentations: Sequence[T.Augmentation] = (),
    ) -> None:
        self.cfg, self.is_train = cfg, is_train
        self.augmentations, self.extra_augmentations = augmentations, list(extra_augmentations)

    def __call__(self, dataset_dict: Mapping[str, Any]) -> Sample:
        cfg = self.cfg
        identity = {
            key: dataset_dict[key] for key in ("file_name", "image_id") if key in dataset_dict
        }
        if not self.is_train:
            rgb = read_image(dataset_dict["file_name"], cfg.INPUT.PIXEL_RANGE)
            if self.augmentations is None:
                return identity | inference_sample(cfg, rgb, self.extra_augmentations)
            steps = [*self.augmentations, *self.extra_augmentations]
            return identity | _unlabeled_sample(cfg, rgb, steps)
        index = dataset_dict.get("sample_index") or SampleIndex(
            0, cfg.SOLVER.MAX_ITER, 0, np.random.randint(2**31)
        )
        record = training_tile(cfg, dataset_dict, index)
        if self.augmentations is not None:
            steps = [*self.augmentations, *self.extra_augmentations]
            return labelled_sample(cfg, record, steps) | identity
        if partners := dataset_dict.get("mosaic_partners"):
            others = [training_tile(cfg, partner, index) for partner in partners]
            mosaic = self._mosaic([record, *others], index)
            if len(mosaic["instances"]) <= cfg.MODEL.DETR.NUM_OBJECT_QUERIES:
                return mosaic | identity
        tile = _tile_of(record)
        steps = training_augmentations(cfg, index, tile.side if tile else 0)
        steps += self.extra_augmentations
        return labelled_sample(cfg, record, steps, self._side()) | identity

    def _side(self) -> int:
        """Decoding a large JPEG at a fraction of its size is several times as fast."""
        largest, crop = max(self.cfg.INPUT.MIN_SIZE_TRAIN), self.cfg.INPUT.CROP
        crops_pixels = crop.ENABLED and crop.TYPE.startswith("absolute") and not crop.RESIZE_FIRST
        return 0 if crops_pixels else largest * (2 if crop.ENABLED else 1)

    def _mosaic(self, images: list[Mapping[str, Any]], index: SampleIndex) -> Sample:
        cfg = self.cfg
        size = mosaic_size(cfg, index, images[0]["height"], images[0]["width"])
        places = quarters(*size, *np.random.uniform(0.3, 0.7, 2))
        pieces = []
        for image, (_, _, width, height) in zip(images, places, strict=True):
            side = max(1, round(min(size) * np.random.uniform(*cfg.INPUT.MOSAIC.SCALE)))
            steps = (
                piece_augmentations(cfg, index, side, (height, width)) + self.extra_augmentations
            )
            # Decoded as for any other sample, so that the loader's cache holds each photo once.
            pieces.append(labelled_sample(cfg, image, steps, self._side(), _SLIVER))
        return assemble(pieces, places, size)


class TiledPhoto(NamedTuple):
    """A sample's `tiles`, from which `run_inference` makes a sample of each in its turn."""

    cfg: CfgNode
    rgb: np.ndarray  # at the photo's own size
    tiles: list[Tile]
    extra_augmentations: Sequence[T.Augmentation] = ()

    def sample(self, tile: Tile) -> Sample:
        steps = [inference_resize(self.cfg, tile), *self.extra_augmentations]
        return _unlabeled_sample(self.cfg, tile.cut(self.rgb), steps)


def unaugmented_sample(cfg: CfgNode, record: Record, with_masks: bool = True) -> Sample:
    """At the test size, with its labels."""
    steps, side = [inference_resize(cfg, _tile_of(record))], cfg.INPUT.MIN_SIZE_TEST
    return labelled_sample(cfg, record, steps, side, with_masks=with_masks)


def inference_resize(cfg: CfgNode, tile: Tile | None = None) -> T.Augmentation:
    if tile:
        return ResizeTile(tile.side, cfg.INPUT.MIN_SIZE_TEST)
    return T.ResizeShortestEdge(cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST)


def inference_sample(
    cfg: CfgNode, rgb: np.ndarray, extra_augmentations: Sequence[T.Augmentation] = ()
) -> Sample:
    """The whole image at the test size and, if the config asks for them, its `tiles`."""
    tiles = photo_tiles(cfg, *rgb.shape[:2])
    sample = _unlabeled_sample(cfg, rgb, [inference_resize(cfg), *extra_augmentations])
    return sample | {"tiles": TiledPhoto(cfg, rgb, tiles, extra_augmentations)} if tiles else sample


def _unlabeled_sample(cfg: CfgNode, rgb: np.ndarray, steps: list[T.Augmentation]) -> Sample:
    resized = _augment(rgb, steps)[0]
    return {"image": to_tensor(cfg, resized), "height": rgb.shape[0], "width": rgb.shape[1]}


def to_tensor(cfg: CfgNode, rgb: np.ndarray) -> Tensor:
    """uint8 [3, H, W], channels last in memory."""
    pixels = rgb if cfg.INPUT.FORMAT == "RGB" else rgb[:, :, ::-1]
    return torch.from_numpy(pixels.copy()).permute(2, 0, 1)


def labelled_sample(
    cfg: CfgNode,
    record: Mapping[str, Any],
    steps: list[T.Augmentation],
    shrink_to: int = 0,
    sliver: float = 0,
    with_masks: bool = True,
) -> Sample:
    """An object with no more than the share `sliver` of its box in view is dropped."""
    path, tile = record["file_name"], _tile_of(record)
    shrink_to = 0 if tile else shrink_to
    decode = partial(read_image, path, cfg.INPUT.PIXEL_RANGE, shrink_to=shrink_to)
    image = read_part((path, shrink_to), decode, tile)
    shrunk = T.ResizeTransform(record["height"], record["width"], *image.shape[:2])
    image, transforms = _augment(image, steps)
    transforms = T.TransformList([shrunk, transforms])
    size = image.shape[:2]

    objects = [item for item in _objects(cfg, record) if not item.get("iscrowd")]
    boxes = Boxes(transforms.apply_box(corner_boxes(objects)))
    whole_areas = boxes.area()
    boxes.clip(size)
    labels = torch.tensor([item["category_id"] for item in objects], dtype=torch.long)
    in_view = boxes.nonempty() & (boxes.area() > sliver * whole_areas)
    instances = Instances(size, gt_boxes=boxes, gt_classes=labels)[in_view]
    if with_masks and (cfg.MODEL.MASK_ON or cfg.MODEL.PANOPTIC_ON):
        objects, boxes = list(compress(objects, in_view.tolist())), instances.gt_boxes
        bitmasks = _masks(record, objects, transforms, size)
        instances.gt_masks = BitMasks(bitmasks)
        # What is left of a cut or turned object has a smaller box than the cut or turned box.
        turned = any(isinstance(step, T.RotationTransform) for step in transforms.transforms)
        is_loose = (boxes.area() < 0.999 * whole_areas[in_view]) | turned
        for index in is_loose.nonzero()[:, 0].tolist():
            left, top, width, height = cv2.boundingRect(bitmasks[index].view(np.uint8))
            boxes.tensor[index] = torch.tensor([left, top, left + width, top + height])
        if not boxes.nonempty().all():
            instances = instances[boxes.nonempty()]
    sample = {"file_name": record["file_name"], "image": to_tensor(cfg, image)}
    return sample | {"instances": instances}


def _tile_of(record: Mapping[str, Any]) -> Tile | None:
    return Tile(*record[TILE_FIELD]) if record.get(TILE_FIELD) else None


def _objects(cfg: CfgNode, record: Mapping[str, Any]) -> list[dict[str, Any]]:
    if not (cfg.MODEL.PANOPTIC_ON and "segments_info" in record):
        return record.get("annotations", [])
    return [
        segment | {"segment_id": segment["id"], "bbox_mode": BoxMode.XYWH_ABS}
        for segment in record["segments_info"]
    ]


def _augment(image: np.ndarray, steps: list[T.Augmentation]) -> tuple[np.ndarray, T.TransformList]:
    inputs = T.AugInput(image)
    transforms = T.AugmentationList(steps)(inputs)
    return inputs.image, transforms


def _masks(
    record: Any, objects: list[dict[str, Any]], transforms: T.TransformList, size: tuple[int, ...]
) -> np.ndarray:
    """[objects, H, W]"""
    result = np.zeros((len(objects), *size), dtype=bool)
    if any("segment_id" in item for item in objects):
        colors = read_part(
            record["pan_seg_file_name"],
            partial(masks.read_segment_colors, record),
            _tile_of(record),
        )
        ids = masks.colors_to_ids(transforms.apply_segmentation(colors))
    for slot, item in zip(result, objects, strict=True):
        if "segment_id" in item:
            slot[:] = ids == item["segment_id"]
        elif isinstance(item["segmentation"], dict):
            by_rows = cv2.transpose(masks.decode(item["segmentation"]).T)  # NumPy's copy is slow
            slot[:] = transforms.apply_segmentation(by_rows)
        else:
            polygons = [
                transforms.apply_coords(np.array(points, float).reshape(-1, 2))
                for points in item["segmentation"]
            ]
            _fill_polygons(slot, polygons)
    return result


def _fill_polygons(mask: np.ndarray, polygons: list[np.ndarray]) -> None:
    """At the cost of their box, and not of the whole mask."""
    bounds = np.add(masks.bounds(polygons), [-1, -1, 2, 2]).reshape(2, 2)
    (left, top), (right, bottom) = bounds.astype(int).clip(0, mask.shape[::-1]).tolist()
    if (patch := mask[top:bottom, left:right]).size:
        moved = [polygon - (left, top) for polygon in polygons]
        patch[:] = masks.decode(masks.polygons_to_rle(moved, *patch.shape))
