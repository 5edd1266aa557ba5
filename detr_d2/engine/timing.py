"""About how long a run will take on this machine, from a few passes of an untrained model."""

import time

import torch
from detectron2.config import CfgNode
from detectron2.utils.events import EventStorage

from detr_d2.data.dataset_mapper import unaugmented_sample
from detr_d2.data.datasets.loading import Data
from detr_d2.data.tile_grid import count_views
from detr_d2.data.tile_records import labelled_tiles
from detr_d2.device import autocast, training_dtype, tune_cpu
from detr_d2.modeling.build import build_model

_TIMED_PIXELS = 2 * 400**2  # a whole batch of large images would keep the user waiting
_EVALUATION_COST = 0.3  # of an image, against training on it


def estimate_seconds(cfg: CfgNode, data: Data) -> float | None:
    """None for a model that cannot run on random weights."""
    assert data.train is not None
    tune_cpu()
    device, solver = torch.device(cfg.MODEL.DEVICE), cfg.SOLVER
    records = labelled_tiles(cfg, data.train, most=1)
    median_index = int(records.counts.argsort()[len(records) // 2])
    sample = unaugmented_sample(cfg, records[median_index])
    fitting = max(1, _TIMED_PIXELS // sample["image"][0].numel())
    images = min(solver.IMS_PER_BATCH, 8 * fitting if device.type == "cuda" else fitting)
    model = build_model(cfg).train()
    try:
        for _ in range(2):  # the first pass is slower
            start = time.perf_counter()
            with EventStorage(), autocast(device, training_dtype(cfg)):
                loss = torch.stack(list(model([sample] * images).values())).sum()
            loss.backward()
            loss.item()  # waits for the device
            per_image = (time.perf_counter() - start) / images
    except FloatingPointError:
        return None
    evaluations = -(-solver.MAX_ITER // (cfg.TEST.EVAL_PERIOD or solver.MAX_ITER))
    tests = list(data.tests.values())[: len(cfg.DATASETS.TEST)]
    validated = sum(count_views(cfg, records.image_sizes) for records in tests)
    trained = solver.MAX_ITER * solver.IMS_PER_BATCH
    return per_image * (trained + _EVALUATION_COST * evaluations * validated)
