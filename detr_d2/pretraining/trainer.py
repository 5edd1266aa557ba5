"""`SimCLRTrainer`: pretrains a backbone on unlabeled images."""

import logging
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.engine import HookBase
from detectron2.layers import FrozenBatchNorm2d
from detectron2.utils import comm

from detr_d2.checkpoint.description import CONVENTIONS
from detr_d2.checkpoint.portable_names import PROJECTION
from detr_d2.checkpoint.writing import save_checkpoint
from detr_d2.config.loading import lookup
from detr_d2.data.build import Batch
from detr_d2.data.datasets.register import checked_set
from detr_d2.engine.base_trainer import BaseTrainer
from detr_d2.files import write_json
from detr_d2.pretraining.inspection import inspect_backbone
from detr_d2.pretraining.photos import PhotoLoader
from detr_d2.pretraining.projection_start import ProjectionStart
from detr_d2.pretraining.simclr import SimCLR
from detr_d2.recipe.resolve import as_resolved
from detr_d2.visualization.report import write_report

logger = logging.getLogger(__name__)


class SimCLRTrainer(BaseTrainer):
    """Use it as `DetrTrainer`. It trains on DATASETS.UNLABELED, and writes `backbone.pth`."""

    purpose = "pretrain"
    memory_cure = "Lower SOLVER.IMS_PER_BATCH or SIMCLR.INPUT_SIZE."

    @classmethod
    def build_train_loader(cls, cfg: CfgNode) -> Iterable[Batch]:
        cfg = as_resolved(cfg, cls.purpose)
        return PhotoLoader(cfg, checked_set(cfg.DATASETS.TRAIN[0]).records)

    def build_hooks(self) -> list[HookBase]:
        start = [ProjectionStart()] if getattr(self.model, "distillation", None) else []
        return [*super().build_hooks(), *start]

    def finish(self) -> dict[str, Any]:
        if comm.is_main_process():
            model, path = self.final_model, self.folder.path / "backbone.pth"
            # As FrozenBN, the tensors are exactly those of stock configs, and fit live BN too.
            backbone = FrozenBatchNorm2d.convert_frozen_batchnorm(model.backbone)
            extra: dict[str, Any] = {"matching_heuristics": True}
            if distillation := getattr(model, "distillation", None):
                extra["projection"] = distillation.projection.state_dict(prefix=PROJECTION)
            save_checkpoint(path, backbone, self.describe(), **extra)
            if isinstance(model, SimCLR) and isinstance(self.data_loader, PhotoLoader):
                views = inspect_backbone(model, self.data_loader)
                write_json(self.folder.path / "inference" / "views.json", views)
            if (self.folder.path / "metrics.json").exists():
                logger.info("The report is %s.", write_report([self.folder.path]))
            _log_next_commands(self.cfg, path)
        return {}


def _log_next_commands(cfg: CfgNode, path: Path) -> None:
    weights = ["MODEL.WEIGHTS", str(path)]
    conventions = [word for key in CONVENTIONS for word in (key, str(lookup(cfg, key)))]
    stock = "configs/COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml"
    ours = ["--config-file", "configs/detr_r50_finetune.yaml", "--data", "DATASET", *weights]
    logger.info(
        "Done. To fine-tune DETR:\n  python train_net.py %s OUTPUT_DIR output/detr\n"
        "To train a stock model under plain Detectron2:\n  python tools/train_net.py %s",
        shlex.join(ours),
        shlex.join(["--config-file", stock, *weights, *conventions]),
    )
