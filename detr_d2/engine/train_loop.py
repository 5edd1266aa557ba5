"""One training step, for both stages and for stock Detectron2 models."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import nullcontext
from itertools import chain
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.engine import TrainerBase
from detectron2.modeling import ResNet
from detectron2.utils import comm
from detectron2.utils.events import get_event_storage
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from detr_d2.data.build import Batch, ResumableLoader
from detr_d2.device import autocast, training_dtype
from detr_d2.engine.ema import ModelEMA, running_statistics
from detr_d2.engine.solver import Solver
from detr_d2.engine.step_metrics import PendingMetrics, StepMetrics
from detr_d2.errors import UserError, bullet_list
from detr_d2.interrupts import pending_signal
from detr_d2.modeling.batch import StepTotals, sample_shape
from detr_d2.modeling.meta_arch import Detr
from detr_d2.modeling.network import DetrNetwork
from detr_d2.modeling.step_context import step_context
from detr_d2.optimization.cuda_graphs import CudaGraphs

logger = logging.getLogger(__name__)


class StepTrainer(TrainerBase):
    """In the place of Detectron2's `SimpleTrainer` and `AMPTrainer`.

    It adds bf16, accumulation, whole-model clipping and a moving average, skips non-finite steps,
    and waits for the device only where the model does. All that the model returns is a loss.
    """

    def __init__(
        self,
        cfg: CfgNode,
        model: nn.Module,
        data_loader: Iterable[Batch],
        optimizer: Optimizer,
        scheduler: LRScheduler,
    ) -> None:
        super().__init__()
        self.cfg, self.model, self.data_loader = cfg, model.train(), data_loader
        self.device, self.dtype = next(model.parameters()).device, training_dtype(cfg)
        self.optimizer, self.solver = (
            optimizer,
            Solver(cfg, model, optimizer, scheduler, self.dtype),
        )
        self.ema = ModelEMA(model, cfg.SOLVER.EMA_DECAY) if cfg.SOLVER.EMA_DECAY else None
        self.lr_scales: dict[str, float] = {}  # by who asks; the first rank's count
        self.observers: list[Callable[[StepMetrics], None]] = [self._log, self._count_bad_steps]
        self.signal = 0  # that any rank had received when the step began
        self.completed_steps = 0
        self.is_whole = True  # False while the weights are half updated
        self._statistics = running_statistics(model)
        self._parallel_model = self._parallelise(model)
        # A subclass might call the network twice in a pass.
        is_graphable = type(model) is Detr and comm.get_world_size() == 1 and not cfg.MODEL.COMPILE
        self.graphs = CudaGraphs(self.device, cfg.MODEL.CUDA_GRAPHS and is_graphable)
        self._batches: Generator[Batch] | None = None
        self._batches_of: Iterable[Batch] | None = None
        self._unread: Callable[[], StepMetrics] | None = None
        self._bad_steps = 0

    def run_step(self) -> None:
        storage, start = get_event_storage(), time.perf_counter()
        samples = self._next_batch()
        storage.put_scalar("data_time", time.perf_counter() - start)
        # Seeded afresh, a step needs no random state from the checkpoint.
        seeds = np.random.SeedSequence([self.cfg.SEED, self.iter, comm.get_rank()])
        torch.manual_seed(int(seeds.generate_state(1)[0]))
        files, totals, lr_scale = self._exchange(samples)
        storage.put_scalar("lr", self.solver.schedule(self.iter) * lr_scale, smoothing_hint=False)

        old_statistics = [buffer.clone() for buffer in self._statistics]
        try:
            scalars, image_losses = self._compute_within_memory(samples, totals)
        except BaseException:
            self.optimizer.zero_grad()
            self._restore_statistics(old_statistics, torch.tensor(True, device=self.device))
            raise
        self.is_whole = False
        scalars["grad_norm"] = self.solver.step(_summed_over_ranks(scalars["total_loss"]), lr_scale)
        self._restore_statistics(old_statistics, ~scalars["grad_norm"].isfinite())
        if self.ema:
            self.ema.update(self.iter)
        self.completed_steps, self.is_whole = self.iter + 1, True

        self.read_metrics()
        self._unread = PendingMetrics(self.iter, files, scalars, image_losses).read
        if self.completed_steps in (1, self.cfg.SOLVER.MAX_ITER):
            self.read_metrics()

    def compute_gradients(
        self, samples: Batch, totals: StepTotals | None = None
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Returns the losses and diagnostics, and a loss for each sample."""
        passes, model = self.cfg.SOLVER.ACCUMULATE, self._parallel_model
        if len(samples) % passes:
            raise UserError(f"SOLVER.ACCUMULATE {passes} cannot split {len(samples)} images.")
        size = len(samples) // passes
        scalars: dict[str, list[Tensor]] = defaultdict(list)
        image_losses = []
        for start in range(0, len(samples), size):
            is_last = start + size == len(samples)
            defers = isinstance(model, DistributedDataParallel) and not is_last
            with model.no_sync() if defers else nullcontext():  # type: ignore[operator]
                precision = autocast(self.device, self.dtype)
                with step_context(totals) as step, precision, self.graphs.activate():
                    losses = model(samples[start : start + size])
                losses = {"total_loss": losses} if isinstance(losses, Tensor) else losses
                losses = {key: _as_number(loss) for key, loss in losses.items()}
                total = torch.stack(list(losses.values())).sum()
                self.solver.backward(total / passes)
            own = total.expand(size) if step.image_losses is None else step.image_losses
            image_losses.append(own.detach())
            copies = {key: value.clone() for key, value in step.scalars.items()}  # maybe of weights
            for key, value in {"total_loss": total, **losses, **copies}.items():
                scalars[key].append(_as_number(value.detach()))
        means = {key: _mean(values) for key, values in scalars.items()}
        return means, torch.cat(image_losses)

    def read_metrics(self) -> None:
        """Hand the last step's numbers to the observers."""
        read, self._unread = self._unread, None
        if read:
            metrics = read()
            for observe in self.observers:
                observe(metrics)

    def close(self) -> None:
        """Stops the loader's workers, and frees the graphs' memory."""
        self._close_batches()
        self.graphs.release()

    def state_dict(self) -> dict[str, Any]:
        return {
            "live_weights": self.model.state_dict(),
            "optimizer": self.solver.state_dict(),
            "report": self._unread() if self._unread else None,
            "bad_steps": self._bad_steps,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The moving average is a checkpoint's main weights, so it has been loaded already."""
        self.model.load_state_dict(state["live_weights"])
        self.solver.load_state_dict(state["optimizer"])
        self._unread = state["report"] and state["report"].copy
        self._bad_steps, self.completed_steps = state["bad_steps"], state["iteration"] + 1

    def _compute_within_memory(
        self, samples: Batch, totals: StepTotals | None
    ) -> tuple[dict[str, Tensor], Tensor]:
        """`compute_gradients`, again without graphs if they hold memory that a batch needs."""
        try:
            return self.compute_gradients(samples, totals)
        except torch.OutOfMemoryError:
            if not self.graphs.graph_count:
                raise
        logger.info("The GPU's memory is full, so training continues without CUDA graphs.")
        self.graphs.release()
        self.graphs.enabled = False
        self.optimizer.zero_grad()
        return self.compute_gradients(samples, totals)

    def _close_batches(self) -> None:
        if self._batches is not None:
            self._batches.close()
        self._batches = None

    def _next_batch(self) -> Batch:
        if self._batches is None or self._batches_of is not self.data_loader:  # a hook may swap it
            self._close_batches()
            loader = self._batches_of = self.data_loader
            is_resumable = isinstance(loader, ResumableLoader)
            self._batches = loader.iterate_from(self.iter) if is_resumable else _endless(loader)  # type: ignore[attr-defined]
        return next(self._batches)

    def _exchange(self, samples: Batch) -> tuple[list[str], StepTotals | None, float]:
        """Share on the host what all ranks must know: the step's files, totals and rate."""
        files = [str(name) for sample in samples for name in np.ravel(sample.get("file_name", "?"))]
        shapes = [sample_shape(sample) for sample in samples if "instances" in sample]
        own = files, shapes, pending_signal(), math.prod(self.lr_scales.values())
        all_files, all_shapes, signals, lr_scales = zip(*comm.all_gather(own), strict=True)
        self.signal = max(signals)
        parts = comm.get_world_size() * self.cfg.SOLVER.ACCUMULATE
        shapes = list(chain(*all_shapes))
        totals = StepTotals.of(shapes, parts) if shapes else None
        if totals:
            totals = totals._replace(canvas=_canvas(shapes, self.device))
        return list(chain(*all_files)), totals, lr_scales[0]

    def _restore_statistics(self, old_values: list[Tensor], condition: Tensor) -> None:
        for buffer, old in zip(self._statistics, old_values, strict=True):
            torch.where(condition, old, buffer, out=buffer)

    def _parallelise(self, model: nn.Module) -> nn.Module:
        core = getattr(model, "network", None) or getattr(model, "backbone", model)
        if self.cfg.MODEL.COMPILE and isinstance(core, DetrNetwork):
            # Layers share their graphs and have one free length. A ResNet would compile again for
            # odd and even sides, until torch gave up.
            for layer in (*core.transformer.encoder, *core.transformer.decoder):
                layer.compile(dynamic=True)
        elif self.cfg.MODEL.COMPILE:
            core.compile()
        if comm.get_world_size() == 1:
            return model
        all_used = isinstance(getattr(core, "backbone", core), ResNet)
        return DistributedDataParallel(
            model, broadcast_buffers=False, find_unused_parameters=not all_used
        )

    def _log(self, metrics: StepMetrics) -> None:
        if all(map(math.isfinite, metrics["scalars"].values())):
            get_event_storage().put_scalars(**metrics["scalars"])

    def _count_bad_steps(self, metrics: StepMetrics) -> None:
        loss, norm = metrics["scalars"]["total_loss"], metrics["scalars"]["grad_norm"]
        # fp16's loss scaler finds its scale by overflowing.
        if math.isfinite(loss) and (math.isfinite(norm) or self.solver.scaler.get_scale() > 1):
            self._bad_steps = 0
            return
        self._bad_steps += 1
        step, images = metrics["iteration"] + 1, bullet_list(metrics["files"], 64)
        logger.warning("Step %d was not finite and was skipped. Its images:%s", step, images)
        if self._bad_steps >= self.cfg.SOLVER.MAX_BAD_STEPS:
            raise UserError(
                f"{self._bad_steps} steps in a row were not finite. Lower SOLVER.BASE_LR, or train "
                "in fp32 (SOLVER.AMP.ENABLED False). A backbone without pretrained weights needs "
                "MODEL.RESNETS.NORM BN. The log names the images."
            )


def _canvas(shapes: Sequence[tuple[int, int, int]], device: torch.device) -> tuple[int, int]:
    """One of a few sizes, as kernels are planned or compiled for each new one."""

    def rounded_up(sides: Sequence[int]) -> int:
        longest = max(sides)
        if device.type == "cuda":
            return longest + -longest % (64 if longest <= 512 else 128)
        # A CPU pays for every pixel, and a side that all images share is a usual one already.
        return longest if min(sides) == longest else longest + -longest % 32

    heights, widths, _ = zip(*shapes, strict=True)
    return rounded_up(heights), rounded_up(widths)


def _as_number(value: Tensor) -> Tensor:
    return value.float().sum() if value.dim() else value.float()


def _mean(values: list[Tensor]) -> Tensor:
    return torch.stack(values).mean() if len(values) > 1 else values[0]


def _summed_over_ranks(value: Tensor) -> Tensor:
    if comm.get_world_size() > 1:
        torch.distributed.all_reduce(value := value.clone())
    return value


def _endless(loader: Iterable[Batch]) -> Generator[Batch]:
    while True:
        batches = iter(loader)
        if (first := next(batches, None)) is None:
            raise UserError("The training loader has run out of batches before the last step.")
        yield first
        yield from batches
