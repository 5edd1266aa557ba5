"""The augmentations of one training image."""

import numpy as np
from detectron2.config import CfgNode
from detectron2.data import transforms as T

from detr_d2.data.samplers import SampleIndex, canny_end
from detr_d2.data.transforms.geometric import RandomPiece, ResizeTile
from detr_d2.data.transforms.photometric import RandomColors, RandomNoise, StressEdges


def training_augmentations(
    cfg: CfgNode, index: SampleIndex, tile_side: int = 0
) -> list[T.Augmentation]:
    """Scale and crop size are the batch's, so that little of the batch is padding.

    A model-labelled image is changed more, as it would teach little if it looked as when labelled.
    """
    inputs, shared = cfg.INPUT, np.random.default_rng(index.batch_seed)
    if tile_side:  # it is a crop already, at the scale that suits its objects
        return [ResizeTile(tile_side, _short_side(inputs, shared)), *_finishing(cfg, index)]
    steps = []
    if inputs.CROP.ENABLED and shared.random() < inputs.CROP.PROB:
        steps += _crop(inputs.CROP, shared)
    elif index.pseudo_labelled and shared.random() < 0.5:
        steps.append(T.RandomCrop("relative", tuple(shared.uniform(0.6, 1, 2))))
    steps.append(T.ResizeShortestEdge(_short_side(inputs, shared), inputs.MAX_SIZE_TRAIN))
    return steps + _finishing(cfg, index)


def mosaic_size(cfg: CfgNode, index: SampleIndex, height: int, width: int) -> tuple[int, int]:
    """The height and width that an image of that size has in the batch, if it is not cropped."""
    side = _short_side(cfg.INPUT, np.random.default_rng(index.batch_seed)) or min(height, width)
    return T.ResizeShortestEdge.get_output_shape(height, width, side, cfg.INPUT.MAX_SIZE_TRAIN)


def piece_augmentations(
    cfg: CfgNode, index: SampleIndex, side: int, size: tuple[int, int]
) -> list[T.Augmentation]:
    """For a mosaic: a piece of at most `size` from an image with a short side of `side`."""
    return [RandomPiece(side, size), *_finishing(cfg, index)]


def _short_side(inputs: CfgNode, shared: np.random.Generator) -> int:
    sizes = inputs.MIN_SIZE_TRAIN
    if inputs.MIN_SIZE_TRAIN_SAMPLING == "range":
        sizes = range(min(sizes), max(sizes) + 1)
    return int(shared.choice(sizes))


def _finishing(cfg: CfgNode, index: SampleIndex) -> list[T.Augmentation]:
    inputs, steps = cfg.INPUT, []
    if inputs.RANDOM_FLIP != "none":
        horizontal = inputs.RANDOM_FLIP == "horizontal"
        steps.append(T.RandomFlip(horizontal=horizontal, vertical=not horizontal))
    if index.iteration < canny_end(cfg):
        steps.append(StressEdges(inputs.CANNY.MODE, inputs.CANNY.ALPHA, inputs.CANNY.THRESHOLDS))
    if inputs.ROTATION.PROB:
        angles = (-inputs.ROTATION.DEGREES, inputs.ROTATION.DEGREES)
        steps.append(T.RandomApply(T.RandomRotation(angles, expand=False), inputs.ROTATION.PROB))
    if inputs.NOISE.PROB:
        noise = RandomNoise(inputs.NOISE.GAUSSIAN_STD, inputs.NOISE.SALT_PEPPER)
        steps.append(T.RandomApply(noise, inputs.NOISE.PROB))
    if index.pseudo_labelled:
        steps.append(RandomColors(0.6, 1.4))
    return steps


def _crop(crop: CfgNode, shared: np.random.Generator) -> list[T.Augmentation]:
    kind, size = crop.TYPE.removesuffix("_range"), tuple(crop.SIZE)
    if crop.TYPE == "absolute_range":
        size = tuple(shared.integers(size[0], size[1] + 1, 2))
    elif crop.TYPE == "relative_range":
        size = tuple(shared.uniform(size, 1))
    steps = [T.RandomCrop(kind, size)]
    if kind == "absolute" and crop.RESIZE_FIRST:
        steps.insert(0, T.ResizeShortestEdge(int(shared.choice(crop.RESIZE_FIRST))))
    return steps
