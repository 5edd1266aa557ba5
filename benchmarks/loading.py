"""CPU milliseconds that a loader's worker spends on a training image, in each mode."""

import argparse
import time
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import cv2

from detr_d2.config.loading import load_config
from detr_d2.data.build import TrainLoader
from detr_d2.data.dataset_mapper import DetrDatasetMapper
from detr_d2.data.datasets.loading import Records
from detr_d2.data.datasets.records import Record
from detr_d2.data.masks import to_rle
from detr_d2.data.memory_file import memory_file
from detr_d2.data.packed_batch import PackedBatch
from detr_d2.recipe.resolve import resolve

MASKS = {"MODEL.MASK_ON": True, "INPUT.MOSAIC.PROB": 0}
MODES: dict[str, dict[str, Any]] = {
    "Plain": {},
    "Masks": MASKS,
    "Mosaic": {"INPUT.MOSAIC.PROB": 1},
    "Mosaic with masks": MASKS | {"INPUT.MOSAIC.PROB": 1},
    "Self-training": {"SELF_TRAINING.SHARE": 1},
    "Self-training with masks": MASKS | {"SELF_TRAINING.SHARE": 1},
    "The paper's crops": {"INPUT.CROP.ENABLED": True, "INPUT.CROP.PROB": 1},
    "Rotation": {"INPUT.ROTATION.PROB": 1},
    "Noise": {"INPUT.NOISE.PROB": 1},
    "Canny": {"INPUT.CANNY.LENGTH": 1},
    "Tiles": {"INPUT.TILES.SIDE": 0.25, "INPUT.MIN_SIZE_TEST": 320},
    "Tiles with masks": MASKS | {"INPUT.TILES.SIDE": 0.25, "INPUT.MIN_SIZE_TEST": 320},
}


def with_rles(record: Record) -> Record:
    """As a model labels it."""
    for item in record["annotations"]:
        if "segmentation" in item:
            item["segmentation"] = to_rle(item["segmentation"], record["height"], record["width"])
    return record


def milliseconds(data: Path, settings: dict[str, Any], steps: int) -> float:
    """With the packing of each batch, and an empty cache to begin with."""
    common = {"DATASETS.SOURCES": str(data), "DATALOADER.NUM_WORKERS": 0, "INPUT.TILES.SIDE": 0}
    resolved = resolve(load_config("detr_r50_finetune", common | settings), "check")
    cfg, records = resolved.cfg, resolved.data.train
    assert records is not None
    loader = TrainLoader(cfg, records, resolved.data.classes, DetrDatasetMapper(cfg))
    if "SELF_TRAINING.SHARE" in settings:
        loader = replace(loader, pseudo_labels=(0, Records(list(map(with_rles, records)))))
    start = time.process_time()
    with memory_file() as file:
        for batch in islice(loader, steps):
            PackedBatch.of(batch, file.fileno())
            file.truncate(0)
    return 1000 * (time.process_time() - start) / (steps * cfg.SOLVER.IMS_PER_BATCH)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a dataset with masks")
    parser.add_argument("--size", type=int, default=800, help="the short side of whole images")
    parser.add_argument("--steps", type=int, default=16)
    options = parser.parse_args()
    cv2.setNumThreads(0)  # as in a worker
    for name, settings in MODES.items():
        sized = {"INPUT.MIN_SIZE_TEST": options.size} | settings
        print(f"| {name} | {milliseconds(options.data, sized, options.steps):.0f} |", flush=True)


if __name__ == "__main__":
    main()
