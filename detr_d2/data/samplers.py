"""Which images make up each training step.

A step's batch and its augmentation follow from the seed and the iteration alone. So a resumed run
sees what an unbroken one would, however far the loader had read ahead and however many ranks share
the work.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import batched
from typing import NamedTuple

import numpy as np
from detectron2.config import CfgNode
from detectron2.data.samplers import RepeatFactorTrainingSampler

from detr_d2.data.datasets.loading import Records
from detr_d2.data.photo_cache import CACHE_BYTES
from detr_d2.data.tile_grid import uses_tiles

TILES_A_DECODING = 8
_PHOTOS_AT_ONCE = 64


class SampleIndex(NamedTuple):
    """One image's turn in a batch."""

    image: int
    iteration: int
    seed: int  # for this image's own choices
    batch_seed: int  # for choices that the batch shares, so that its images come out alike in size
    pseudo_labelled: bool = False  # whether `image` counts among the model-labelled ones


class Phase:
    """Epochs over a pool of images, in batches of similar aspect ratio."""

    def __init__(self, pool: np.ndarray, groups: np.ndarray, batch: int, seed: list[int]) -> None:
        self.pool, self.groups, self.batch, self.seed = pool, groups, batch, seed
        self._epoch, self._batches = -1, np.empty((0, batch), int)

    def images(self, step: int) -> list[int]:
        per_epoch = max(1, len(self.pool) // self.batch)
        epoch, position = divmod(step, per_epoch)
        if epoch != self._epoch:
            rng = np.random.default_rng([*self.seed, epoch])
            order = np.resize(rng.permutation(self.pool), per_epoch * self.batch)
            self._epoch, self._batches = epoch, self._in_batches(order, rng)
        return self._batches[position].tolist()

    def _in_batches(self, order: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        order = order[np.argsort(self.groups[order], kind="stable")]
        return rng.permutation(order.reshape(-1, self.batch))


class TilePhase(Phase):
    """Epochs that stay with a few photos at a time, so that each is decoded once for many tiles.

    `groups` numbers the photo of each image in the pool.
    """

    def __init__(
        self, pool: np.ndarray, groups: np.ndarray, batch: int, seed: list[int], photos_at_once: int
    ) -> None:
        super().__init__(pool, groups, batch, seed)
        self.photos_at_once = photos_at_once

    def _in_batches(self, order: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        photos, owners = np.unique(self.groups[order], return_inverse=True)
        turn_count = math.ceil(len(photos) / self.photos_at_once)
        turns = rng.permutation(len(photos)) * turn_count // len(photos)
        return order[np.argsort(turns[owners], kind="stable")].reshape(-1, self.batch)


class PseudoLabelPhase(NamedTuple):
    """From iteration `start` on, this share of the steps is of model-labelled images."""

    start: int
    share: float
    phase: Phase

    def images(self, iteration: int) -> list[int]:
        before, after = (math.ceil(self.share * (iteration - self.start + n)) for n in (0, 1))
        return self.phase.images(before) if after > before else []


class StepSampler:
    """Phases with the iteration at which each ends."""

    def __init__(
        self,
        seed: int,
        phases: list[tuple[int, Phase]],
        pseudo_labels: PseudoLabelPhase | None = None,
    ) -> None:
        self.seed, self.phases, self.pseudo_labels = seed, phases, pseudo_labels

    def indices(self, iteration: int) -> list[SampleIndex]:
        pseudo_images = self.pseudo_labels.images(iteration) if self.pseudo_labels else []
        phase = next(phase for end, phase in self.phases if iteration < end)
        images = pseudo_images or phase.images(iteration)
        rng = np.random.default_rng([self.seed, iteration])
        shared, *own = rng.integers(2**32, size=len(images) + 1).tolist()
        return [
            SampleIndex(image, iteration, seed, shared, bool(pseudo_images))
            for image, seed in zip(images, own, strict=True)
        ]

    def batches(self, start: int, rank: int, ranks: int) -> Iterator[list[SampleIndex]]:
        for iteration in range(start, self.phases[-1][0]):
            yield self.indices(iteration)[rank::ranks]


def canny_end(cfg: CfgNode) -> int:
    return round(cfg.INPUT.CANNY.LENGTH * cfg.SOLVER.MAX_ITER)


def round_bounds(cfg: CfgNode) -> list[int]:
    """The iteration at which each round of self-training starts, and then the last one's end."""
    settings, length = cfg.SELF_TRAINING, cfg.SOLVER.MAX_ITER
    first, end = round(settings.START * length), round(settings.END * length)
    images = (end - first) * settings.SHARE * cfg.SOLVER.IMS_PER_BATCH
    rounds = min(end - first, math.ceil(images / settings.ROUND_IMAGES))
    return np.linspace(first, end, rounds + 1).astype(int).tolist()


def class_covering_images(records: Records, seed: int, images: int, objects: int) -> np.ndarray:
    """Random images with at most so many objects. Classes take turns, so rare ones are there."""
    rank = np.random.default_rng(seed).permutation(len(records))
    owners = np.repeat(np.arange(len(records)), records.counts)
    turns = np.full(len(records), np.inf)
    for label in np.unique(records.labels):
        holders = np.unique(owners[records.labels == label])
        turns[holders] = np.minimum(turns[holders], rank[holders].argsort().argsort())
    order = np.lexsort((rank, turns))[: min(images, np.count_nonzero(records.counts))]
    return order[: max(1, np.count_nonzero(records.counts[order].cumsum() <= objects))]


def aspect_groups(sizes: np.ndarray) -> np.ndarray:
    """Images of one group, sizes [images, 2], need at most a tenth of padding in a batch."""
    return np.round(np.log2(sizes[:, 0] / sizes[:, 1]) * 8).astype(int)


def detection_sampler(
    cfg: CfgNode, records: Records, parts: int, pseudo_labels: tuple[int, Records] | None = None
) -> StepSampler:
    """`parts` is ranks times accumulation passes: every batch divides by it.

    `pseudo_labels` is the first iteration of a round of self-training, and its images.
    """

    def divisible(batch: float) -> int:
        return max(1, round(batch / parts)) * parts

    length, batch, subset = cfg.SOLVER.MAX_ITER, cfg.SOLVER.IMS_PER_BATCH, cfg.SOLVER.SUBSET_WARMUP
    groups = aspect_groups(records.image_sizes) * cfg.DATALOADER.ASPECT_RATIO_GROUPING
    rng = np.random.default_rng(cfg.SEED)
    pool = rng.permutation(np.repeat(np.arange(len(records)), _repeats(cfg, records, rng)))

    subset_end = round(subset.LENGTH * length)
    subset_batch = divisible(subset.IMS_PER_BATCH or batch / 2)
    subset_size = max(subset_batch, round(subset.FRACTION * len(pool)))
    stages = [(subset_end, subset_size, subset_batch), (length, len(pool), batch)]
    if cfg.INPUT.CANNY.BATCHES:
        confined = [
            (min(end, canny_end(cfg)), min(size, cfg.INPUT.CANNY.BATCHES * images), images)
            for end, size, images in stages
        ]
        stages = confined + stages
    cached = CACHE_BYTES // (3 * int(records.image_sizes.prod(1).max()))
    at_once = int(
        np.clip(cached // 2, 1, _PHOTOS_AT_ONCE)
    )  # the rest is for those before and after

    def labelled_phase(size: int, images: int) -> Phase:
        if not uses_tiles(cfg):
            return Phase(pool[:size], groups, images, [cfg.SEED, size])
        tiles, photos = pool[:size].repeat(TILES_A_DECODING), np.arange(len(records))
        return TilePhase(tiles, photos, images, [cfg.SEED, size], at_once)

    phases = [(end, labelled_phase(size, images)) for end, size, images in stages]
    if pseudo_labels is None:
        return StepSampler(cfg.SEED, phases)
    start, unlabeled = pseudo_labels
    everything, seed = np.arange(len(unlabeled)), [cfg.SEED, start]
    phase = Phase(everything, aspect_groups(unlabeled.image_sizes), batch, seed)
    if uses_tiles(cfg):  # these records are tiles already
        photos = np.unique([tile["file_name"] for tile in unlabeled], return_inverse=True)[1]
        phase = TilePhase(everything, photos, batch, seed, at_once)
    return StepSampler(cfg.SEED, phases, PseudoLabelPhase(start, cfg.SELF_TRAINING.SHARE, phase))


def same_shape_batches(
    cfg: CfgNode, records: Records, images: Iterable[int], size: int
) -> list[list[int]]:
    """Batches that need no padding at the test size."""
    by_shape = defaultdict(list)
    has_one_size = cfg.INPUT.MIN_SIZE_TEST and not uses_tiles(cfg)  # for each aspect ratio
    for index in images:
        width, height = records.image_sizes[index].tolist()
        by_shape[width / height if has_one_size else (width, height)].append(index)
    return [list(batch) for indices in by_shape.values() for batch in batched(indices, size)]


def _repeats(cfg: CfgNode, records: Records, rng: np.random.Generator) -> np.ndarray:
    """How often each image comes in an epoch."""
    repeats = np.ones(len(records))
    if cfg.DATALOADER.SAMPLER_TRAIN == "RepeatFactorTrainingSampler":
        repeats = RepeatFactorTrainingSampler.repeat_factors_from_category_frequency(
            records, cfg.DATALOADER.REPEAT_THRESHOLD
        ).numpy()
    if cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS:
        repeats = repeats * (records.counts > 0)
    return (repeats + rng.random(len(records))).astype(int)
