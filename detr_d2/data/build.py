"""Loaders for training and for inference. Their batches are lists of Detectron2's samples."""

import logging
import multiprocessing
import random
import resource
import signal
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Sized
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import cv2
import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from torch.utils.data import DataLoader, Dataset

from detr_d2.data.dataset_mapper import DetrDatasetMapper, Sample
from detr_d2.data.datasets.loading import Records
from detr_d2.data.datasets.records import Category, Record
from detr_d2.data.datasets.register import DatasetDict, standard_dict
from detr_d2.data.datasets.validation import too_many_unreadable
from detr_d2.data.memory_file import memory_file
from detr_d2.data.packed_batch import PackedBatch
from detr_d2.data.photo_cache import PhotoCache
from detr_d2.data.samplers import SampleIndex, detection_sampler, same_shape_batches
from detr_d2.data.tile_grid import uses_tiles
from detr_d2.data.tile_records import TILE_FIELD
from detr_d2.device import batch_for_testing
from detr_d2.errors import UserError
from detr_d2.interrupts import STOP_SIGNALS, interruptible
from detr_d2.progress import tracked

logger = logging.getLogger(__name__)

Batch = list[Sample]
Mapper = Callable[[DatasetDict], Sample | None]

_STAND_INS = 16  # images that are tried in turn when one cannot be read
_PREFETCH = 2  # batches a worker
_OPEN_FILES_A_WORKER, _SEMAPHORES_A_WORKER = 32, 12  # with room for a second loader, and the rest


class ResumableLoader(ABC):
    """A training loader that can start at any step, which makes resuming exact."""

    @abstractmethod
    def iterate_from(self, iteration: int) -> Generator[Batch]: ...

    def __iter__(self) -> Iterator[Batch]:
        return self.iterate_from(0)


@dataclass
class TrainLoader(ResumableLoader):
    cfg: CfgNode
    records: Records
    classes: Sequence[Category]
    mapper: Mapper
    pseudo_labels: tuple[int, Records] | None = None  # from that iteration on

    def iterate_from(self, iteration: int) -> Generator[Batch]:
        rank, ranks = comm.get_rank(), comm.get_world_size()
        parts = ranks * self.cfg.SOLVER.ACCUMULATE
        sampler = detection_sampler(self.cfg, self.records, parts, self.pseudo_labels)
        rereads = uses_tiles(self.cfg) or self.cfg.INPUT.MOSAIC.PROB
        load = PhotoCache().serving(self.sample) if rereads else self.sample
        return load_batches(self.cfg, load, sampler.batches(iteration, rank, ranks))

    def sample(self, index: SampleIndex) -> Sample:
        is_pseudo = index.pseudo_labelled and self.pseudo_labels
        records = self.pseudo_labels[1] if self.pseudo_labels and is_pseudo else self.records
        # Augmentations draw from the global generators.
        for seed in (np.random.seed, random.seed, torch.default_generator.manual_seed):
            seed(index.seed)
        mosaic = self.cfg.INPUT.MOSAIC
        is_mosaic_phase = index.iteration < mosaic.LENGTH * self.cfg.SOLVER.MAX_ITER

        def load(image: int) -> Sample | None:
            dataset_dict = self._as_dict(records[image]) | {"sample_index": index}
            if mosaic.PROB and is_mosaic_phase and np.random.rand() < mosaic.PROB:
                partners = np.random.randint(len(records), size=3)
                dataset_dict["mosaic_partners"] = [self._as_dict(records[i]) for i in partners]
            return self.mapper(dataset_dict)

        return first_readable(load, index.image, len(records))

    def _as_dict(self, record: Record) -> DatasetDict:
        return standard_dict(record, self.classes, not isinstance(self.mapper, DetrDatasetMapper))


class InferenceLoader:
    """This rank's share of one pass over images, in batches that need no padding."""

    def __init__(
        self,
        cfg: CfgNode,
        records: Records,
        load: Callable[[Record], Sample | None],
        images: Iterable[int] | None = None,
    ) -> None:
        self.cfg, self.records, self.load = cfg, records, load
        size = batch_for_testing(cfg)
        if cfg.MODEL.MASK_ON:  # outputs at the photo's own size are held for the whole batch
            size = max(1, min(size, 2**24 // int(records.image_sizes.prod(1).max())))
        images = range(len(records)) if images is None else images
        self.is_of_tiles = uses_tiles(cfg) and len(records) > 0 and TILE_FIELD in records[0]
        if self.is_of_tiles:
            images = sorted(images)  # photo by photo
        elif uses_tiles(cfg):
            size = 1  # its tiles make the batches
        batches = same_shape_batches(cfg, records, images, size)
        self.batches = batches[comm.get_rank() :: comm.get_world_size()]

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Generator[Batch]:
        skipped = 0
        load = PhotoCache().serving(self._sample) if self.is_of_tiles else self._sample
        with closing(load_batches(self.cfg, load, self.batches)) as batches:
            for batch in batches:
                samples = [sample for sample in batch if sample]
                skipped += len(batch) - len(samples)
                if skipped and too_many_unreadable(skipped, len(self.records)):
                    raise UserError(f"{skipped} images can no longer be read; the log names them.")
                if samples:
                    yield samples

    def _sample(self, index: int) -> Sample | None:
        sample = _unless_unreadable(partial(self.load, self.records[index]))
        return sample and sample | {"index": index}


def sweep(loader: Iterable[Batch], title: str) -> Generator[Batch]:
    """One pass that shows its progress and heeds signals. Close it to stop the workers."""
    batches = iter(loader)
    total = len(loader) if isinstance(loader, Sized) else None
    try:
        yield from interruptible(tracked(batches, title, total, "batch"))
    finally:
        if isinstance(batches, Generator):
            batches.close()


def first_readable[T](load: Callable[[int], T | None], image: int, count: int) -> T:
    """An image that was damaged after the run began gives its turn to the next."""
    for offset in range(_STAND_INS):
        if (sample := _unless_unreadable(partial(load, (image + offset) % count))) is not None:
            return sample
    raise UserError(f"{_STAND_INS} images in a row cannot be read. Is their disk still mounted?")


def load_batches[K](
    cfg: CfgNode,
    load: Callable[[K], Any],
    batches: Iterable[Sequence[K]],
    collate: Callable[[Batch], Batch] = list,
) -> Generator[Batch]:
    """`load(key)` for each key of each batch. Close it to stop the workers."""
    workers = _workers_that_fit(max(0, cfg.DATALOADER.NUM_WORKERS))
    with ExitStack() as stack:
        # One for each batch that is under way, and one for that which is being unpacked.
        slots = _PREFETCH * workers + 1 if workers else 0
        descriptors = [stack.enter_context(memory_file()).fileno() for _ in range(slots)]
        loader = DataLoader(
            _Batches(load, collate, descriptors),
            batch_size=None,
            sampler=enumerate(batches),
            collate_fn=_unchanged,
            num_workers=workers,
            prefetch_factor=_PREFETCH if workers else None,
            pin_memory=workers > 0 and torch.device(cfg.MODEL.DEVICE).type == "cuda",
            worker_init_fn=_start_worker,
            multiprocessing_context="fork" if workers else None,  # shares the records and the cache
            generator=torch.Generator(),  # leaves the global random state alone
        )
        try:
            for batch in loader:
                if isinstance(batch, UserError):
                    raise batch
                yield batch.unpack() if isinstance(batch, PackedBatch) else batch
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # they would keep the workers alive
            raise


@dataclass
class _Batches(Dataset[Batch | PackedBatch | UserError]):
    load: Callable[[Any], Any]
    collate: Callable[[Batch], Batch]
    descriptors: list[int]  # of the files that batches are packed into in turn, if in workers

    def __getitem__(self, numbered_keys: Any) -> Batch | PackedBatch | UserError:
        number, keys = numbered_keys
        try:
            batch = self.collate([self.load(key) for key in keys])
        except UserError as error:  # raised in a worker, it would come wrapped in a traceback
            return error
        if not self.descriptors:
            return batch
        return PackedBatch.of(batch, self.descriptors[number % len(self.descriptors)])


def _workers_that_fit(wanted: int) -> int:
    """A loader that fails halfway through starting its workers leaves the others running."""
    open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    workers = min(wanted, open_files // _OPEN_FILES_A_WORKER) if open_files > 0 else wanted
    cure = "Raise the limit on open files (ulimit -n)"
    try:
        context = multiprocessing.get_context("fork")
        _ = [context.Lock() for _ in range(_SEMAPHORES_A_WORKER * workers)]
    except OSError:
        workers, cure = 0, "Make room in /dev/shm (Docker's --shm-size)"
    if workers < wanted:
        logger.warning("Loading with %d of %d workers. %s for more.", workers, wanted, cure)
    return workers


def _unless_unreadable[T](load: Callable[[], T | None]) -> T | None:
    try:
        return load()
    except UserError as error:
        logger.warning("Left out: %s", error)
        return None


def _unchanged(batch: Any) -> Any:
    return batch


def _start_worker(_: int) -> None:
    cv2.setNumThreads(0)
    # These reach the whole process group. The trainer finishes its step, saves, and stops us.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
