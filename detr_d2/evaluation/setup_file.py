"""`inference/setup.json`: what an evaluation was of, for the report."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.utils import comm

from detr_d2.config.loading import lookup
from detr_d2.data.datasets.discovery import ROOT_MARK
from detr_d2.data.datasets.entries import CHECKED, parts_of
from detr_d2.data.datasets.register import entry_of
from detr_d2.files import compute_digest, write_json
from detr_d2.recipe.resolve import Resolved

RESULTS_DIGEST_KEY = "results_sha256"
_OF_THE_MODEL = ("MODEL.META_ARCHITECTURE", "INPUT.MIN_SIZE_TEST", "TEST.PRECISION")
_OF_TRAINING = """MODEL.WEIGHTS MODEL.BASE_WEIGHTS INPUT.MIN_SIZE_TRAIN SOLVER.MAX_ITER
    SOLVER.IMS_PER_BATCH SOLVER.BASE_LR SEED DATASETS.UNLABELED""".split()


def write_setup(
    folder: Path,
    resolved: Resolved,
    given: CfgNode,
    weights: str,
    step: int | None = None,
) -> None:
    """`given` is the config before it was resolved. `results.json` must be written first."""
    if not comm.is_main_process():
        return
    cfg, train = resolved.cfg, resolved.data.train
    keys = [*_OF_THE_MODEL, *(_OF_TRAINING if train else ()), "DATASETS.NEGATIVES"]
    settings = {key: lookup(cfg, key) for key in keys if lookup(cfg, key) not in ("", (), [])}
    dataset_keys = (f"DATASETS.{name}" for name in ("SOURCES", "TRAIN", "TEST", "RESERVED"))
    named_elsewhere = (*dataset_keys, "OUTPUT_DIR")
    settings |= {key: lookup(cfg, key) for key in given.USER_KEYS if key not in named_elsewhere}
    setup: dict[str, Any] = {
        "weights": weights,
        "step": step,
        RESULTS_DIGEST_KEY: compute_digest(folder / "results.json"),
        "folder": os.path.normpath(cfg.OUTPUT_DIR),
        "sources": list(given.DATASETS.SOURCES),
        "datasets": _datasets(cfg, given.DATASETS.SOURCES),
        "overrides": {key: str(lookup(given, key)) for key in given.USER_KEYS},
        "negatives": list(cfg.DATASETS.NEGATIVES),
        "validation": cfg.DATASETS.TEST[0].removesuffix(CHECKED),
        "settings": {key: str(value) for key, value in settings.items()},
    }
    if train:
        images, classes = np.repeat(np.arange(len(train)), train.counts), len(resolved.data.classes)
        holders = np.unique([train.labels, images], axis=1)[0]
        setup["training"] = {
            "name": cfg.DATASETS.TRAIN[0].removesuffix(CHECKED),
            "images": len(train),
            "empty_images": int((train.counts == 0).sum()),
            "unlabeled_images": len(resolved.unlabeled.paths) if resolved.unlabeled else 0,
            "objects_by_class": np.bincount(train.labels, minlength=classes).tolist(),
            "images_by_class": np.bincount(holders, minlength=classes).tolist(),
            "steps": cfg.SOLVER.MAX_ITER,
        }
    write_json(folder / "inference" / "setup.json", setup)


def _datasets(cfg: CfgNode, sources: Sequence[str]) -> list[str]:
    """What to give to --data for all that the run trained or was scored on."""
    paths = list(sources)
    for name in (*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST):
        for part in parts_of(entry_of(name)):
            path = part.partition("::")[0].partition(ROOT_MARK)[0]
            is_covered = any(Path(path).resolve().is_relative_to(Path(p).resolve()) for p in paths)
            if os.path.exists(path) and not is_covered:  # a registered set has no path
                paths.append(path)
    return paths
