"""The teacher's architecture and weights, from the Hugging Face hub or a folder."""

from typing import Any

import torch
from detectron2.config import CfgNode
from torch import Tensor

from detr_d2.checkpoint.downloading import local_file
from detr_d2.checkpoint.reading import read_file
from detr_d2.device import training_dtype
from detr_d2.errors import UserError, bullet_list
from detr_d2.files import read_json
from detr_d2.modeling.teacher import (
    Teacher,
    plain_architecture,
    teacher_architecture,
    transformers_model,
)


def read_hub_config(name: str) -> dict[str, Any]:
    path = local_file(name, needs_preprocessor=False).with_name("config.json")
    if not path.is_file():
        raise UserError(f"There is no config.json beside the weights of {name}.")
    return read_json(path)


def read_architecture(name: str) -> dict[str, Any]:
    return plain_architecture(read_hub_config(name))


def read_teacher_tensors(cfg: CfgNode) -> dict[str, Tensor]:
    """The state dict of `Teacher.vit`."""
    model_class, config = transformers_model(teacher_architecture(cfg))
    vit = from_pretrained(model_class, config, cfg.MODEL.TEACHER.WEIGHTS, "MODEL.TEACHER.WEIGHTS")
    return vit.state_dict()


def from_pretrained(model_class: Any, config: Any, name: str, option: str) -> Any:
    """A model of transformers, whole. `option` is where the user has given its `name`."""
    from transformers.utils import logging as transformers_logging

    transformers_logging.disable_progress_bar()
    # transformers knows how its names have changed since a file was published.
    model, report = model_class.from_pretrained(
        None,
        config=config,
        state_dict=read_file(name, needs_preprocessor=False).content,
        dtype=torch.float32,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    if misfits := [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]:
        raise UserError(
            f"{name} lacks these tensors of its config.json. Download it again, or "
            f"give another {option}:{bullet_list(sorted(misfits), 5)}"
        )
    return model


def load_teacher(cfg: CfgNode) -> Teacher:
    """One that is part of no model, on the run's device and in its number format."""
    with torch.random.fork_rng(devices=[]):  # a resumed run loads it at another step
        teacher = Teacher(cfg)
        teacher.vit.load_state_dict(read_teacher_tensors(cfg))
    teacher.vit.to(training_dtype(cfg))  # autocast would convert frozen weights in every pass
    return teacher.to(cfg.MODEL.DEVICE)
