"""Hooks that evaluate during training, keep the best model, and stop early."""

import hashlib
import logging
import math
from collections.abc import Sequence
from typing import Any

from detectron2.engine import HookBase
from detectron2.utils import comm

from detr_d2.checkpoint import format1
from detr_d2.data.datasets.register import CheckedSet
from detr_d2.data.datasets.splits import are_enough
from detr_d2.evaluation.evaluator import DetectionEvaluator
from detr_d2.evaluation.metrics import headline
from detr_d2.evaluation.setup_file import write_setup
from detr_d2.evaluation.testing import validation_loss, write_results
from detr_d2.files import read_json
from detr_d2.modeling.operating_point import OperatingPoint
from detr_d2.recipe.resolve import with_output_dir

logger = logging.getLogger(__name__)


class FitBeforeEvaluation(HookBase):
    """For a part of the model that is fitted, not trained. It must come before `Validation`."""

    def fit(self) -> None:
        raise NotImplementedError

    def before_train(self) -> None:
        if self.trainer.start_iter and self.trainer.is_evaluation_due:
            self.fit()  # the last fit may have been interrupted

    def after_step(self) -> None:
        if self.trainer.is_evaluation_due:
            self.fit()


class Validation(HookBase):
    """The first set decides. `results.json` and `inference/` are those of `model_best.pth`."""

    def __init__(self, sets: Sequence[CheckedSet]) -> None:
        self.sets, records = sets, sets[0].records
        self.can_choose = are_enough(len(records), len(records.labels))
        labels = sorted(records.label_digests().items())
        self.digest = hashlib.sha256(repr(labels).encode()).hexdigest()
        self.best: float | None = None
        self.since_best = 0
        self.is_pending = False  # whether the current step's evaluation is still to be finished
        self.seen_steps = 0  # an earlier hook that is interrupted keeps a step from this one

    def before_train(self) -> None:
        self.seen_steps = self.trainer.step.completed_steps
        if not self.can_choose:
            records = self.sets[0].records
            logger.info(
                "%d validation images with %d objects are too few to choose by, so model_best.pth "
                "will be the latest model, with a cautious threshold and uncalibrated scores.",
                *(len(records), len(records.labels)),
            )
        if self.is_pending or (self.trainer.finished and self.best is None):
            self._validate()

    def after_step(self) -> None:
        self.seen_steps = self.trainer.step.completed_steps
        if self.trainer.is_evaluation_due:
            self.is_pending = True
            self.trainer.save_checkpoint()
            self._validate()

    def state_dict(self) -> dict[str, Any]:
        has_missed_step = self.seen_steps < self.trainer.step.completed_steps
        return {
            "best": self.best,
            "since_best": self.since_best,
            "data": self.digest,
            "pending": self.is_pending or (has_missed_step and self.trainer.is_evaluation_due),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.is_pending = state.get("pending", False)
        in_format_1 = "".join(format1.records_digest(one.records) for one in self.sets)
        if state["data"] in (self.digest, in_format_1):  # a score on other images is no bar to beat
            self.best, self.since_best = state["best"], state["since_best"]

    def _validate(self) -> None:
        trainer, patience = self.trainer, self.trainer.cfg.SOLVER.PATIENCE
        trainer.storage.iter = trainer.step.completed_steps - 1
        score, trainer.operating_point = self._evaluate()
        # On a tie, as at AP 0, and while there is no figure, the longer trained model wins.
        has_bar = self.can_choose and self.best is not None and not math.isnan(self.best)
        has_improved = not has_bar or score > (self.best or 0)
        if has_improved or score == self.best:
            if comm.is_main_process():
                trainer.checkpointer.save("model_best")
                trainer.folder.keep_latest_evaluation()
            self.best = score
        self.since_best = 0 if has_improved else self.since_best + 1
        self.is_pending = False
        if patience and self.since_best >= patience and not trainer.finished:
            logger.info(
                "Stopping: %d evaluations have not beaten %.2f.", self.since_best, self.best
            )
            trainer.ended_early = True
        if trainer.finished and score != self.best and not has_improved:
            logger.info("model_best.pth scored %.2f; results.json describes it.", self.best)

    def _evaluate(self) -> tuple[float, OperatingPoint]:
        """The headline figure and the operating point, on every rank."""
        trainer, folder = self.trainer, self.trainer.folder.latest_evaluation
        cfg, model = with_output_dir(trainer.cfg, folder), trainer.final_model
        analysis = folder / "inference" / "analysis.json"
        if comm.is_main_process():
            analysis.unlink(missing_ok=True)
        results = trainer.test(cfg, model)
        write_results(folder, results)
        weights, step = str(trainer.folder.path / "model_best.pth"), trainer.step.completed_steps
        write_setup(folder, trainer.resolved, trainer.given_cfg, weights, step)
        figures: dict[str, Any] = next(iter(results.values())) if len(self.sets) > 1 else results
        if not comm.all_gather(analysis.exists())[0]:  # the user's own evaluator has run
            evaluator = DetectionEvaluator(self.sets[0], analysis.parent)
            figures = trainer.run_evaluator(cfg, model, cfg.DATASETS.TEST[0], evaluator) | figures
        scalars = {
            f"{kind}/{key}": value
            for kind, values in figures.items()
            for key, value in (values.items() if isinstance(values, dict) else [("", values)])
        }
        if cfg.TEST.LOSS_IMAGES:
            scalars["validation_loss"] = validation_loss(cfg, model, self.sets[0].records)
            logger.info("Validation loss %.3f.", scalars["validation_loss"])
        for key, value in scalars.items():
            if isinstance(value, int | float) and math.isfinite(value):
                trainer.storage.put_scalar(key.rstrip("/"), value, smoothing_hint=False)
        outcome = None
        if comm.is_main_process():
            point = OperatingPoint.from_dict(read_json(analysis)["operating_point"])
            outcome = float(headline(figures)), point
        return comm.all_gather(outcome)[0]
