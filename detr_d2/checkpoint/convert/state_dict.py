"""The tensors in another project's file, under the names that it gave them or Detectron2's."""

import re
from typing import Any

import numpy as np
import torch
from detectron2.checkpoint.c2_model_loading import (
    convert_basic_c2_names,
    convert_c2_detectron_names,
)
from torch import Tensor


def find_state_dict(content: dict[str, Any]) -> dict[str, Tensor]:
    wrapped = (content.get(key) for key in ("model", "state_dict", "blobs"))
    state = next((value for value in wrapped if isinstance(value, dict)), content)
    return {
        name: torch.tensor(value) if isinstance(value, np.ndarray) else value
        for name, value in state.items()
        if isinstance(value, Tensor | np.ndarray)
    }


def is_caffe2(state: dict[str, Tensor]) -> bool:
    return "conv1_w" in state


def from_caffe2(blobs: dict[str, Tensor]) -> dict[str, Tensor]:
    blobs = {name: blob for name, blob in blobs.items() if not name.endswith("_momentum")}
    if "cls_score_w" in blobs:
        tensors = convert_c2_detectron_names(blobs)[0]
    else:
        tensors = dict(zip(convert_basic_c2_names(list(blobs)), blobs.values(), strict=True))
    tensors = {re.sub(r"^conv1\.", "stem.conv1.", name): value for name, value in tensors.items()}
    tensors.pop("stem.conv1.bias", None)  # the ImageNet files have one, and Detectron2 drops it
    # Caffe2 folded the statistics into scale and shift.
    for name, scale in list(tensors.items()):
        if name.endswith(".norm.weight"):
            norm = name.removesuffix(".weight")
            tensors.setdefault(f"{norm}.running_mean", torch.zeros_like(scale))
            tensors.setdefault(f"{norm}.running_var", torch.ones_like(scale) - 1e-5)
    return tensors
