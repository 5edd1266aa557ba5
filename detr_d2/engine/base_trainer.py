"""What the trainers of both stages share: the run's folder, its hooks, saving and resuming."""

import logging
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import Any, ClassVar

import torch
from detectron2.config import CfgNode
from detectron2.engine import DefaultTrainer, HookBase, TrainerBase
from detectron2.utils import comm
from detectron2.utils.events import EventStorage, EventWriter, JSONWriter, TensorboardXWriter
from torch import nn

from detr_d2.checkpoint.description import describe
from detr_d2.checkpoint.loading import load_weights
from detr_d2.config.loading import apply_layer
from detr_d2.config.provenance import with_user_keys
from detr_d2.data.images import ranks_sharing_probes
from detr_d2.device import tune_cpu
from detr_d2.engine.checkpointer import TrainerCheckpointer
from detr_d2.engine.hooks import LearningRateFile, Progress, Writers
from detr_d2.engine.launch import share_batch_norm
from detr_d2.engine.loss_watch import LossWatch
from detr_d2.engine.resuming import check_same_run, run_identity
from detr_d2.engine.run_folder import RunFolder
from detr_d2.engine.solver import build_optimizer
from detr_d2.engine.train_loop import StepTrainer
from detr_d2.errors import Interrupted, UserError, explaining_lack_of_memory
from detr_d2.interrupts import deferring_signals, pending_signal
from detr_d2.modeling.build import build_model
from detr_d2.modeling.operating_point import OperatingPoint
from detr_d2.recipe.resolve import Purpose, Resolved, as_resolved, resolve

logger = logging.getLogger(__name__)


class BaseTrainer(DefaultTrainer):
    """Detectron2's `DefaultTrainer` around our own step, with exact resuming.

    Attributes:
        cfg: resolved and frozen. The config that was passed in is left as it is.
        resolved: the data and the starting weights.
        model, optimizer, scheduler, data_loader, checkpointer: as in `DefaultTrainer`.
    """

    purpose: ClassVar[Purpose]
    memory_cure: ClassVar[str]

    def __init__(self, cfg: CfgNode, overrides: Mapping[str, Any] | None = None) -> None:
        """`overrides` are dotted keys and values, applied to a copy of `cfg`."""
        self.given_cfg = cfg = with_user_keys(cfg)  # resolving forgets what the user said
        apply_layer(cfg, overrides or {})
        TrainerBase.__init__(self)  # DefaultTrainer's own would build a SimpleTrainer
        tune_cpu()
        self.folder = RunFolder(cfg.OUTPUT_DIR)
        with self._working():
            # A folder with a checkpoint can only be resumed, so the config must fit that one.
            self._resumed = self.folder.read_latest_checkpoint()
            with ranks_sharing_probes():
                self.resolved = self._resolve(cfg)
            self.cfg = cfg = self.resolved.cfg
            torch.backends.cudnn.benchmark = cfg.CUDNN_BENCHMARK
            torch.manual_seed(cfg.SEED)
            model, sources = self.build_model(cfg), self.resolved.sources
            self._identity = run_identity(self.resolved)
            if self._resumed and self._resumed.training:
                check_same_run(self.resolved, self._identity, self._resumed.training)
            load_weights(model, sources, self.resolved.data.classes, complete=bool(self._resumed))
            for source in sources:
                source.tensors.clear()
            if comm.get_world_size() > 1:
                share_batch_norm(model, torch.device(cfg.MODEL.DEVICE))
            optimizer = self.build_optimizer(cfg, model)
            self.scheduler = self.build_lr_scheduler(cfg, optimizer)
            loader = self.build_train_loader(cfg)
            self._trainer = self.step = StepTrainer(cfg, model, loader, optimizer, self.scheduler)
            self.checkpointer = TrainerCheckpointer(self)
            self.max_iter, self.ended_early = cfg.SOLVER.MAX_ITER, False
            self.operating_point = (
                self._resumed.operating_point if self._resumed else OperatingPoint()
            )
            self._saved_steps, self._saved_at = 0, math.inf
            self.register_hooks(self.build_hooks())

    def _resolve(self, cfg: CfgNode) -> Resolved:
        return resolve(cfg, self.purpose, self._resumed)

    @property
    def final_model(self) -> nn.Module:
        """The weights that are evaluated and saved: the moving average, if the run keeps one."""
        return self.step.ema.model if self.step.ema else self.model

    @property
    def finished(self) -> bool:
        return self.ended_early or self.step.completed_steps >= self.max_iter

    @classmethod
    def build_model(cls, cfg: CfgNode) -> nn.Module:
        return build_model(as_resolved(cfg, cls.purpose))

    @classmethod
    def build_optimizer(cls, cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
        return build_optimizer(cfg, model)

    def build_hooks(self) -> list[HookBase]:
        """Rates and checkpoints are not left to hooks, so no list can lose them."""
        hooks: list[HookBase] = [LearningRateFile(self.folder.path / "lr_scale")]
        if self.cfg.SOLVER.LOSS_WATCH.ENABLED:
            unlabeled, has_labels = self.resolved.unlabeled, self.resolved.data.train is not None
            ignored = unlabeled.paths if unlabeled and has_labels else []
            ranking_file = self.folder.path / "suspected_labels.json"
            hooks.append(LossWatch(self.cfg.SOLVER.LOSS_WATCH, ranking_file, ignored))
        return [Progress(), *hooks, Writers()]

    def build_writers(self) -> list[EventWriter]:
        folder = self.folder.path
        return [JSONWriter(str(folder / "metrics.json")), TensorboardXWriter(str(folder))]

    def resume_or_load(self, resume: bool = True) -> None:
        """Go on from the last checkpoint in OUTPUT_DIR, or else start from MODEL.WEIGHTS.

        Register your hooks first, so that they get their state back.
        """
        with self._working():
            self.folder.check_usable(resume)
            if self._resumed and self._resumed.training:
                self.load_state_dict(self._resumed.training)
                self._resumed.training = None
            elif resume and not self.step.completed_steps:
                logger.info("%s has no checkpoint, so the run starts at step 1.", self.folder.path)

    def train(self) -> dict[str, Any]:
        """Train to the end, and return what `results.json` holds.

        Ctrl-C, SIGTERM and SIGHUP save a checkpoint and raise a `KeyboardInterrupt`.
        """
        with self._working():
            self.start_iter = self.iter = self.step.completed_steps
            self.folder.check_usable(resume=bool(self.start_iter))
            self.folder.begin(self.cfg, resumed=bool(self.start_iter))
            if self.step.ema and not self.start_iter:  # the user may have changed the model
                self.step.ema.model.load_state_dict(self.model.state_dict())
            with deferring_signals(), closing(self.step), EventStorage(self.iter) as self.storage:
                self._run_steps()
            return self.finish()

    def finish(self) -> dict[str, Any]:
        """Write what a complete run leaves."""
        raise NotImplementedError

    def describe(self) -> dict[str, Any]:
        data = self.resolved.data
        return describe(self.cfg, data.classes, self.operating_point, data.seen)

    def save_checkpoint(self, name: str = "") -> None:
        """One to resume from. Under a `name` of its own, it is never pruned."""
        steps = self.step.completed_steps
        if comm.is_main_process():
            if name:
                self.checkpointer.save(name, training=self.state_dict())
            else:
                self.checkpointer.save(f"model_{steps - 1:07}")
                self.folder.mark_latest(self.cfg.SOLVER.KEEP_CHECKPOINTS)
        if not name:
            self._saved_steps, self._saved_at = steps, time.monotonic()

    def state_dict(self) -> dict[str, Any]:
        progress = {"iteration": self.step.completed_steps - 1, "ended_early": self.ended_early}
        return TrainerBase.state_dict(self) | self.step.state_dict() | self._identity | progress

    def load_state_dict(self, state: dict[str, Any]) -> None:
        hooks = {type(hook).__qualname__ for hook in self._hooks}
        wanted = {name: value for name, value in state.get("hooks", {}).items() if name in hooks}
        TrainerBase.load_state_dict(self, state | {"hooks": wanted})
        self.step.load_state_dict(state)
        self.ended_early = state["ended_early"] and self.cfg.SOLVER.PATIENCE > 0
        self.start_iter = self._saved_steps = self.step.completed_steps

    def _run_steps(self) -> None:
        if self.finished:
            logger.info("This run has made all its steps.")
        else:
            logger.info(
                "Steps %d to %d, %d images each, on %d x %s in %s.",
                *(self.start_iter + 1, self.max_iter, self.cfg.SOLVER.IMS_PER_BATCH),
                *(comm.get_world_size(), self.cfg.MODEL.DEVICE, str(self.step.dtype)[6:]),
            )
        self._saved_at = time.monotonic()
        try:
            self.before_train()
            while not self.finished:
                self.iter = self.step.completed_steps
                self.before_step()
                self.run_step()
                self.after_step()
                # Ranks must stop at one step, so they go by what they agreed on at its start.
                signal = self.step.signal if comm.get_world_size() > 1 else pending_signal()
                if signal and not self.finished:
                    raise Interrupted(signal)
                if self._is_checkpoint_due():
                    self.save_checkpoint()
            self.save_checkpoint()
            if comm.is_main_process():
                self.folder.mark_latest(keep=1)
            self.iter = self.step.completed_steps  # as Detectron2's hooks expect after a whole run
        except BaseException as error:
            self._rescue(error)
            raise
        finally:
            self.after_train()

    def _is_checkpoint_due(self) -> bool:
        steps, period = self.step.completed_steps, self.cfg.SOLVER.CHECKPOINT_PERIOD
        longest = 60 * self.cfg.SOLVER.CHECKPOINT_MINUTES or math.inf
        is_due = (period and steps % period == 0) or time.monotonic() - self._saved_at > longest
        return bool(is_due) and steps > self._saved_steps and not self.finished

    def _rescue(self, error: BaseException) -> None:
        if self.step.is_whole and self.step.completed_steps > self.start_iter:
            with suppress(UserError):  # the disk may be what failed
                self.save_checkpoint()
        if self._saved_steps:
            logger.info("Saved after step %d. Continue with --resume.", self._saved_steps)
        if isinstance(error, Interrupted):
            comm.synchronize()  # a rank that left first would have the saving one killed

    @contextmanager
    def _working(self) -> Iterator[None]:
        try:
            with self.folder.opened(), explaining_lack_of_memory(self.memory_cure):
                yield
        except FloatingPointError as error:  # stock R-CNNs raise it for non-finite proposals
            raise UserError(
                f"{error} Lower SOLVER.BASE_LR, and start from pretrained weights."
            ) from error
