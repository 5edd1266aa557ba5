"""Detectron2's own optimizer is SGD whatever the config says, and DETR learns nothing with it.

`DefaultTrainer` gives the model no sign of who builds it, so the call stack is asked.
"""

import inspect
import traceback

from detectron2.engine import DefaultTrainer

from detr_d2.errors import UserError


def refuse_default_optimizer() -> None:
    stock_builder = inspect.getattr_static(DefaultTrainer, "build_optimizer")
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code is not DefaultTrainer.__init__.__code__:
            continue
        trainer = frame.f_locals["self"]
        if inspect.getattr_static(trainer, "build_optimizer") is stock_builder:
            raise UserError(
                f"{type(trainer).__name__} would train DETR with Detectron2's SGD, which does not "
                "work for it. Use detr_d2.DetrTrainer in place of DefaultTrainer, or override "
                "build_optimizer with AdamW and clipping of the whole model's gradient."
            )
