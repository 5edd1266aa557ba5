"""What a model and our trainer may tell each other in a step, beside the samples and the losses.

It works like Detectron2's `get_event_storage`, but never waits for the device.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from torch import Tensor

from detr_d2.modeling.batch import StepTotals


@dataclass
class StepContext:
    """`totals` comes from the trainer. The model may fill in the rest."""

    totals: StepTotals | None = None
    scalars: dict[str, Tensor] = field(default_factory=dict)  # logged, and not trained on
    image_losses: Tensor | None = None  # [B], for the loss watch


_CURRENT: ContextVar[StepContext | None] = ContextVar("step_context", default=None)


def get_step_context() -> StepContext:
    """Under any other trainer it is an empty one that nobody reads."""
    return _CURRENT.get() or StepContext()


@contextmanager
def step_context(totals: StepTotals | None) -> Iterator[StepContext]:
    token = _CURRENT.set(context := StepContext(totals))
    try:
        yield context
    finally:
        _CURRENT.reset(token)
