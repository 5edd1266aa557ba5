"""A weights file's content, read without running code from it."""

import argparse
import pickle
from pathlib import Path, PosixPath
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file

from detr_d2.checkpoint.downloading import HUB_CONFIGS, HUB_SUFFIXES, local_file
from detr_d2.errors import UserError
from detr_d2.files import read_json

_NUMPY_BUILDERS = {
    f"{core}.multiarray.{builder.__name__}": builder
    for core in ("numpy.core", "numpy._core")
    for builder in (np.zeros(0).__reduce__()[0], np.float64(0).__reduce__()[0])
    if callable(builder)
} | {"numpy.ndarray": np.ndarray, "numpy.dtype": np.dtype}
_NUMPY_TYPES = [type(np.dtype(name)) for name in ("f2", "f4", "f8", "i4", "i8", "u1", "?")]


class WeightsFile(NamedTuple):
    content: dict[str, Any]
    config: dict[str, Any]  # the files that transformers and timm save beside it, or empty
    preprocessor: dict[str, Any]


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" in _NUMPY_BUILDERS:
            return _NUMPY_BUILDERS[f"{module}.{name}"]
        if (module, name) in (("collections", "OrderedDict"), ("_codecs", "encode")):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"Unsupported global: {module}.{name}")


def read_file(name: str, needs_preprocessor: bool = True) -> WeightsFile:
    path = local_file(name, needs_preprocessor)
    try:
        content = _load(path)
    except Exception as error:  # damaged files fail in many ways, all with the same cure
        if isinstance(error, pickle.UnpicklingError) and "global" in str(error).lower():
            raise UserError(
                f"{name} holds Python objects besides weights, and opening it could run code. "
                "If you trust it, load it yourself and save its state dict alone."
            ) from error
        raise UserError(
            f"{name} is damaged or is not a weights file ({type(error).__name__}). "
            "Expected a complete .pth, .pkl or .safetensors file."
        ) from error
    if not isinstance(content, dict):
        raise UserError(f"{name} holds a {type(content).__name__}, not named weights.")
    beside = [path.with_name(config) for config in HUB_CONFIGS]
    is_from_hub = path.suffix in HUB_SUFFIXES
    configs: list[Any] = [
        read_json(file) if is_from_hub and file.is_file() else {} for file in beside
    ]
    return WeightsFile(content, *configs)


def _load(path: Path) -> Any:
    if path.suffix == ".safetensors":
        return load_file(path)
    if path.suffix == ".pkl":
        with path.open("rb") as file:
            return _ArrayUnpickler(file, encoding="latin1").load()
    # Official DETR checkpoints keep their arguments, and many trainers a NumPy score.
    renamed = [(builder, name) for name, builder in _NUMPY_BUILDERS.items()]
    harmless: list[Any] = [argparse.Namespace, PosixPath, *renamed, *_NUMPY_TYPES]
    with torch.serialization.safe_globals(harmless):
        return torch.load(path, map_location="cpu", weights_only=True)
