"""Hooks of every run: its progress, its writers, and a rate that the user may change meanwhile."""

import logging
import math
import time
from datetime import timedelta
from pathlib import Path
from statistics import median

from detectron2.engine import HookBase
from detectron2.utils import comm
from detectron2.utils.events import EventWriter
from tqdm import tqdm

from detr_d2.progress import LINE_SECONDS, progress_bar

logger = logging.getLogger(__name__)

LOG_PERIOD = 20  # steps
_NOT_SHOWN = ("time", "data_time", "grad_norm", "lr", "validation_loss")


class Progress(HookBase):
    """A bar on a terminal, and lines in the log from the first step on."""

    def __init__(self) -> None:
        self.bar = tqdm(disable=True)
        self.last_line = -math.inf
        self.seconds: list[float] = []

    def before_train(self) -> None:
        self.bar = progress_bar("Training", self.trainer.max_iter, self.trainer.start_iter, "step")

    def before_step(self) -> None:
        self.step_start = time.monotonic()

    def after_step(self) -> None:
        trainer, now = self.trainer, time.monotonic()
        self.seconds = [*self.seconds[-5 * LOG_PERIOD :], now - self.step_start]
        trainer.storage.put_scalar("time", self.seconds[-1])
        if latest := trainer.storage.latest().get("total_loss"):
            self.bar.set_postfix_str(f"loss {latest[0]:.3f}", refresh=False)
        self.bar.update()
        is_round = (trainer.iter + 1) % LOG_PERIOD == 0
        if is_round or trainer.finished or now - self.last_line > LINE_SECONDS:
            self.last_line = now
            logger.info("%s", self._line())

    def after_train(self) -> None:
        self.bar.close()

    def _line(self) -> str:
        trainer = self.trainer
        seconds, histories = median(self.seconds), trainer.storage.histories()
        left = timedelta(seconds=round(seconds * (trainer.max_iter - trainer.iter - 1)))
        fields = [
            f"step {trainer.iter + 1}/{trainer.max_iter}",
            f"eta {left}",
            f"{seconds:.2f} s/step",
        ]
        for name, history in histories.items():
            if name not in _NOT_SHOWN and "/" not in name:
                fields.append(f"{name} {history.median(LOG_PERIOD):.3f}")
        return "  ".join([*fields, f"lr {histories['lr'].latest():.2g}"])


class Writers(HookBase):
    """Runs the trainer's `build_writers`. They open their files only once the folder is ours."""

    writers: list[EventWriter] | tuple[()] = ()

    def before_train(self) -> None:
        self.writers = self.trainer.build_writers() if comm.is_main_process() else []
        self._write()  # an evaluation that was left over from before resuming

    def after_step(self) -> None:
        period = self.trainer.cfg.TEST.EVAL_PERIOD or LOG_PERIOD
        if any((self.trainer.iter + 1) % steps == 0 for steps in (LOG_PERIOD, period)):
            self._write()

    def after_train(self) -> None:
        self._write()
        for writer in self.writers:
            writer.close()
        self.writers = ()

    def _write(self) -> None:
        for writer in self.writers if self.trainer.storage.latest() else ():
            writer.write()


class LearningRateFile(HookBase):
    """A number in this file multiplies the rate."""

    def __init__(self, path: Path) -> None:
        self.path, self.text = path, b""

    def before_step(self) -> None:
        text = self.path.read_bytes() if self.path.exists() else b""
        if text == self.text:
            return
        self.text = text
        try:
            if not 0 <= (scale := float(text.decode("utf-8-sig").strip() or 1)) < math.inf:
                raise ValueError
        except ValueError:
            logger.warning("%s must hold one number, like 0.5. The rate stays.", self.path)
        else:
            self.trainer.step.lr_scales["file"] = scale
            logger.info("%s multiplies the learning rate by %g.", self.path, scale)
