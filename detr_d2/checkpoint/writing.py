"""Saving through Detectron2's checkpointer, all or nothing."""

from pathlib import Path
from typing import Any

from detectron2.checkpoint import DetectionCheckpointer
from torch import nn

from detr_d2.checkpoint.description import KEY
from detr_d2.errors import UserError
from detr_d2.files import replacing


class _UntaggedCheckpointer(DetectionCheckpointer):
    def tag_last_checkpoint(self, last_filename_basename: str) -> None:
        """Not every file is one to resume from, and this one is not yet in its place."""


def save_checkpoint(
    path: Path, model: nn.Module, description: dict[str, Any], **extra: Any
) -> None:
    try:
        with replacing(path) as scratch:
            checkpointer = _UntaggedCheckpointer(model, str(path.parent), save_to_disk=True)
            checkpointer.save(scratch.stem, **{KEY: description}, **extra)
    except (OSError, RuntimeError) as error:  # torch reports a short write as a RuntimeError
        raise UserError(
            f"{path} could not be written ({error}). Is the disk full? "
            "Earlier checkpoints are whole: make room, and go on with --resume."
        ) from error
