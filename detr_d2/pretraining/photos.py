"""Photos for SimCLR: decoded once, at reduced size, into memory that all workers share."""

import mmap
from collections.abc import Generator
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from PIL import Image

from detr_d2.data.build import Batch, ResumableLoader, first_readable, load_batches
from detr_d2.data.datasets.loading import Records
from detr_d2.data.images import read_image
from detr_d2.data.samplers import Phase, SampleIndex, StepSampler
from detr_d2.pretraining.views import DRAWS


class PhotoLoader(ResumableLoader):
    def __init__(self, cfg: CfgNode, records: Records) -> None:
        self.cfg, sizes = cfg, records.image_sizes
        self.paths = paths = [record["file_name"] for record in records]
        self.aspects = sizes[:, 0] / sizes[:, 1]
        # Twice the view: small crops keep detail, and the largest shrink without aliasing.
        wanted = max(2 * cfg.SIMCLR.INPUT_SIZE, cfg.MODEL.TEACHER.INPUT_SIZE)
        self.side = min(wanted, int(sizes.max()))
        slot = self.side**2 * 3
        slots = max(1, min(len(paths), int(cfg.SIMCLR.CACHE_GB * 2**30) // slot))
        # An anonymous map takes memory only as it fills, and needs no room in /dev/shm.
        memory = np.frombuffer(mmap.mmap(-1, slots * (slot + 1)), np.uint8)
        self.filled, self.cache = (
            memory[:slots],
            memory[slots:].reshape(-1, self.side, self.side, 3),
        )

    def iterate_from(self, iteration: int) -> Generator[Batch]:
        cfg, everything = self.cfg, np.arange(len(self.paths))
        phase = Phase(everything, np.zeros_like(everything), cfg.SOLVER.IMS_PER_BATCH, [cfg.SEED])
        sampler = StepSampler(cfg.SEED, [(cfg.SOLVER.MAX_ITER, phase)])
        batches = sampler.batches(iteration, comm.get_rank(), comm.get_world_size())
        return load_batches(cfg, self.sample, batches, stack_photos)

    def sample(self, index: SampleIndex) -> dict[str, Any]:
        draws = np.random.default_rng(index.seed).random((2, DRAWS), dtype=np.float32)

        def load(image: int) -> dict[str, Any]:
            sample = {"square": self._square(image), "aspect": self.aspects[image], "draws": draws}
            return sample | {"file_name": self.paths[image]}

        return first_readable(load, index.image, len(self.paths))

    def _square(self, index: int) -> np.ndarray:
        cached = index < len(self.cache)
        if cached and self.filled[index]:
            return self.cache[index]
        image = Image.fromarray(
            read_image(self.paths[index], self.cfg.INPUT.PIXEL_RANGE, shrink_to=self.side)
        )
        square = np.asarray(image.resize((self.side, self.side), Image.Resampling.BILINEAR))
        if cached:
            self.cache[index] = square
            self.filled[index] = 1
        return square


def stack_photos(samples: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """One sample for the whole batch: hundreds of small tensors are slow to leave a worker."""
    stacked = {
        "squares": torch.from_numpy(np.stack([sample["square"] for sample in samples])),
        "aspects": torch.tensor([sample["aspect"] for sample in samples], dtype=torch.float32),
        "draws": torch.from_numpy(np.stack([sample["draws"] for sample in samples], axis=1)),
        "file_name": [sample["file_name"] for sample in samples],
    }
    return [stacked]
