"""Reading the loss: a spike points at a label, and a lasting rise at the learning rate."""

import logging
import math
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from statistics import median
from typing import Any

from detectron2.config import CfgNode
from detectron2.engine import HookBase
from detectron2.utils import comm

from detr_d2.engine.step_metrics import StepMetrics
from detr_d2.files import write_json

logger = logging.getLogger(__name__)

SPIKE = 2.0  # an image's loss, as a multiple of its contemporaries' median


class LossWatch(HookBase):
    """Every rank gets the same metrics, so all decide alike."""

    def __init__(self, settings: CfgNode, ranking_file: Path, ignored: Iterable[str] = ()) -> None:
        self.settings, self.ranking_file = settings, ranking_file
        # Pseudo-labels have a higher loss, and are not the user's to correct.
        self.ignored = set(ignored)
        self.has_risen = False
        self.losses: deque[float] = deque(maxlen=3 * settings.WINDOW)
        self.image_losses: deque[float] = deque(maxlen=100)
        self.images: dict[str, list[float]] = {}  # weighted log excess, weight, visits, spikes
        self.level_before_rise: float | None = None

    def before_train(self) -> None:
        if self.observe not in self.trainer.step.observers:
            self.trainer.step.observers.append(self.observe)

    def before_step(self) -> None:
        is_calm = self.level_before_rise is None
        self.trainer.step.lr_scales["loss watch"] = 1.0 if is_calm else self.settings.LR_FACTOR

    def after_step(self) -> None:
        if self.has_risen:
            self.trainer.save_checkpoint("model_loss_rise")
            self.has_risen = False
        if (self.trainer.iter + 1) % (10 * self.settings.WINDOW) == 0:
            self._write_ranking()

    def after_train(self) -> None:
        self._write_ranking()

    def observe(self, metrics: StepMetrics) -> None:
        loss = metrics["scalars"]["total_loss"]
        if math.isfinite(loss) and self.ignored.isdisjoint(metrics["files"]):
            if len(metrics["per_image"]) == len(metrics["files"]):
                self._watch_images(metrics)
            self._watch_level(loss, metrics["iteration"])

    def ranking(self) -> list[dict[str, Any]]:
        """Worst first. `excess` is how many times the usual loss an image had, on average."""
        rows: list[dict[str, Any]] = [
            {
                "file_name": name,
                "excess": math.exp(total / weight),
                "visits": visits,
                "spikes": spikes,
            }
            for name, (total, weight, visits, spikes) in self.images.items()
        ]
        return sorted(rows, key=lambda row: -row["excess"])

    def _write_ranking(self) -> None:
        if comm.is_main_process():
            write_json(self.ranking_file, self.ranking(), indent=1)

    def _watch_images(self, metrics: StepMetrics) -> None:
        self.image_losses.extend(metrics["per_image"])
        usual = median(self.image_losses) + 1e-6
        weight = metrics["iteration"] + 1  # an untrained model is surprised by right labels too
        for name, loss in zip(metrics["files"], metrics["per_image"], strict=True):
            excess = (loss + 1e-6) / usual
            gains = (weight * math.log(excess), weight, 1, excess > SPIKE)
            self.images[name] = [
                a + b for a, b in zip(self.images.get(name, [0] * 4), gains, strict=True)
            ]

    def _watch_level(self, loss: float, iteration: int) -> None:
        self.losses.append(loss)
        window, losses = self.settings.WINDOW, list(self.losses)
        if len(losses) < 2 * window:
            return
        level, earlier = median(losses[-window:]), median(losses[:-window])  # medians ignore spikes
        if self.level_before_rise is None and level > self.settings.RISE * earlier:
            self.level_before_rise = earlier
            self.has_risen = True
            logger.warning(
                "By step %d the loss has risen from %.3g to %.3g. Saving model_loss_rise.pth, and "
                "multiplying the rate by %g until it is back.",
                *(iteration + 1, earlier, level, self.settings.LR_FACTOR),
            )
        elif self.level_before_rise is not None and level <= 1.1 * self.level_before_rise:
            self.level_before_rise = None
            logger.info(
                "By step %d the loss is back at %.3g, and so is the rate.", iteration + 1, level
            )

    def state_dict(self) -> dict[str, Any]:
        return {
            "losses": list(self.losses),
            "image_losses": list(self.image_losses),
            "images": self.images,
            "level_before_rise": self.level_before_rise,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.losses.extend(state["losses"])
        self.image_losses.extend(state["image_losses"])
        self.images, self.level_before_rise = state["images"], state["level_before_rise"]
