"""Running a model over a test set, and telling the results."""

import logging
import math
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.evaluation import DatasetEvaluator
from detectron2.utils import comm
from detectron2.utils.events import EventStorage
from tabulate import tabulate
from torch import nn

from detr_d2.data.build import Batch, InferenceLoader, sweep
from detr_d2.data.dataset_mapper import unaugmented_sample
from detr_d2.data.datasets.loading import Records
from detr_d2.data.tile_records import labelled_tiles
from detr_d2.device import autocast, choose_dtype, training_dtype
from detr_d2.evaluation.evaluator import DetectionEvaluator
from detr_d2.evaluation.run_files import KINDS
from detr_d2.files import write_json
from detr_d2.modeling.inference import run_inference
from detr_d2.modeling.techniques.feature_erasing import FeatureErasing

logger = logging.getLogger(__name__)


def inference_on_dataset(
    cfg: CfgNode,
    model: nn.Module,
    loader: Iterable[Batch],
    evaluator: DatasetEvaluator,
    negatives: Iterable[Batch] | None = None,
) -> dict[str, Any]:
    """Detectron2's, with our precision, progress and signals, and no full-size masks for ours."""
    device = torch.device(cfg.MODEL.DEVICE)
    takes_rle = isinstance(evaluator, DetectionEvaluator)

    def predict(batch: Batch) -> list[dict[str, Any]]:
        with autocast(device, choose_dtype(cfg.TEST.PRECISION, device)):
            return run_inference(model, batch, rle_masks=takes_rle)

    evaluator.reset()
    with in_mode(model, training=False):
        with closing(sweep(loader, "Evaluating")) as batches:
            for batch in batches:
                evaluator.process(batch, predict(batch))
        if negatives is not None and isinstance(evaluator, DetectionEvaluator):
            with closing(sweep(negatives, "Negatives")) as batches:
                for batch in batches:
                    evaluator.process_negatives(predict(batch))
    return evaluator.evaluate() or {}


@torch.no_grad()
def validation_loss(cfg: CfgNode, model: nn.Module, records: Records) -> float:
    """The training loss of evenly spaced images, one at a time, without dropout or augmentation."""
    records = labelled_tiles(cfg, records, most=8 * cfg.TEST.LOSS_IMAGES)
    count = min(cfg.TEST.LOSS_IMAGES, len(records))
    images = np.linspace(0, len(records) - 1, count).astype(int).tolist()
    loader = InferenceLoader(cfg, records, partial(unaugmented_sample, cfg), images)
    losses = []
    with (
        in_mode(model, training=True),
        EventStorage(),  # stock models log as they go
        closing(sweep(loader, "Validation loss")) as batches,
    ):
        for module in model.modules():
            is_norm = hasattr(module, "track_running_stats")
            if is_norm or isinstance(module, nn.Dropout | FeatureErasing):
                module.eval()
        for sample in (sample for batch in batches for sample in batch):
            with autocast(torch.device(cfg.MODEL.DEVICE), training_dtype(cfg)):
                losses.append(float(sum(model([sample]).values())))
    return float(np.mean([loss for share in comm.all_gather(losses) for loss in share]))


def write_results(folder: Path, results: dict[str, Any]) -> dict[str, Any]:
    """Returns them as `results.json` has them, with None where there is no figure."""
    plain = _plain(results)
    if comm.is_main_process():
        write_json(folder / "results.json", plain, 1)
    return plain


def log_results(name: str, results: dict[str, Any]) -> None:
    for kind, figures in results.items():
        if kind not in KINDS:
            logger.info("%s on %s: %s", kind, name, figures)
            continue
        overall = {key: value for key, value in figures.items() if not key.startswith("AP-")}
        by_class = [(k[3:], f"{v:.2f}") for k, v in figures.items() if k not in overall and v >= 0]
        summary = ""
        if (stderr := overall.pop("AP_stderr", math.nan)) >= 0:
            summary = f" AP {overall['AP']:.1f} ± {stderr:.1f} (standard error)"
        tables = [tabulate([overall.values()], list(overall), "pipe", floatfmt=".2f")]
        if len(by_class) > 1:
            wide = [sum(group, ()) for group in batched(by_class, 3)]
            tables.append(tabulate(wide, ["class", "AP"] * 3, "pipe", disable_numparse=True))
        logger.info("%s on %s:%s\n%s", kind, name, summary, "\n".join(tables))


@contextmanager
def in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    was_training = model.training
    model.train(training)
    try:
        yield
    finally:
        model.train(was_training)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    value = value.tolist() if hasattr(value, "tolist") else value
    return None if isinstance(value, float) and math.isnan(value) else value
