"""`trainer.checkpointer`, for the trainer itself and for Detectron2's hooks."""

import re
import weakref
from typing import Any

from detectron2.checkpoint import DetectionCheckpointer

from detr_d2.checkpoint.loading import load_weights
from detr_d2.checkpoint.weights import read_weights
from detr_d2.checkpoint.writing import save_checkpoint
from detr_d2.data.fingerprints import union
from detr_d2.recipe.datasets import seen_by


class TrainerCheckpointer(DetectionCheckpointer):
    """What it saves is written atomically and describes itself. Numbered files can be resumed."""

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer.final_model, trainer.cfg.OUTPUT_DIR)
        self.trainer = weakref.proxy(trainer)

    def save(self, name: str, **extra: Any) -> None:
        if self.save_to_disk:
            if re.fullmatch(r"model_\d{7}", name):
                extra["training"] = self.trainer.state_dict()
            path = self.trainer.folder.path / f"{name}.pth"
            save_checkpoint(path, self.model, self.trainer.describe(), **extra)

    def load(self, path: str, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Weights of any supported kind, into the live model and its moving average."""
        weights, data = read_weights(str(path)), self.trainer.resolved.data
        load_weights(self.trainer.model, [weights], data.classes)
        self.model.load_state_dict(self.trainer.model.state_dict())
        data.seen = union(data.seen, seen_by([weights]))
        return {}
