"""Installed as `detectron2._C`, the module of compiled operators, which has none here.

DETR, SimCLR, Faster R-CNN, Mask R-CNN and RetinaNet call only torchvision's operators.
"""

from collections.abc import Callable
from functools import partial
from typing import NoReturn

import torch


def _raise_absent(name: str, *args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError(
        f"Detectron2's compiled operator {name} is absent: `detr-d2 install-detectron2` installs "
        "only Python files. For a full build, which needs a C++ compiler and, for a GPU, nvcc:\n"
        "  pip uninstall detectron2 && pip install 'torch<2.16' torchvision setuptools\n"
        "  pip install --no-build-isolation git+https://github.com/facebookresearch/detectron2.git"
    )


def __getattr__(name: str) -> Callable[..., NoReturn]:
    if name.startswith("_"):  # probes by the import system and by `inspect`
        raise AttributeError(name)
    return partial(_raise_absent, name)


# `collect_env_info` calls these three, and `default_setup` calls that.
def get_compiler_version() -> str:
    return "none (Python files only)"


get_cuda_version = get_compiler_version


def has_cuda() -> bool:
    return False


# The one operator that Detectron2 reaches through `torch.ops`.
torch.library.define(
    "detectron2::nms_rotated", "(Tensor boxes, Tensor scores, float iou) -> Tensor"
)
torch.library.impl("detectron2::nms_rotated", "default", partial(_raise_absent, "nms_rotated"))
