"""Which device and number format to compute in, and how to keep the device busy."""

import ctypes
import os
import platform
import re
import shutil
import subprocess
import warnings
from contextlib import nullcontext
from functools import cache
from pathlib import Path

import torch
from detectron2.config import CfgNode
from torch import Tensor

from detr_d2.errors import UserError

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(name: str) -> str:
    if name == "auto":
        if reason := explain_unusable_gpu():
            warnings.warn(f"COMPUTING ON THE CPU. {reason}", RuntimeWarning, stacklevel=1)
        return "cuda" if torch.cuda.is_available() and not reason else "cpu"
    if not (match := re.fullmatch(r"cpu|cuda(?::(\d+))?", name)):
        raise UserError(f"Unknown device {name!r}. Use auto, cpu, cuda or a card such as cuda:1.")
    if name == "cpu":
        return name
    index = int(match[1]) if match[1] else None
    if index and torch.cuda.is_available() and index >= (count := torch.cuda.device_count()):
        raise UserError(f"The device is {name!r}, but the cards here are cuda:0 to {count - 1}.")
    reason = explain_unusable_gpu(index)
    if reason or not torch.cuda.is_available():
        cure = reason or "Use auto or cpu."
        raise UserError(f"The device is {name!r}, but PyTorch finds no CUDA GPU to use. {cure}")
    return name


def explain_unusable_gpu(index: int | None = None) -> str | None:
    """Why PyTorch cannot compute on that NVIDIA GPU. None if it can, or if there is no GPU."""
    if torch.cuda.is_available():
        cause = _explain_missing_kernels(index) if torch.version.cuda else None
    elif os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not has_nvidia_gpu():
        cause = None
    elif torch.version.cuda:
        cause = (
            f"cannot start CUDA {torch.version.cuda}. `nvidia-smi` shows the highest CUDA version "
            "that the driver supports: update the driver if that is lower, and check "
            "CUDA_VISIBLE_DEVICES"
        )
    else:
        cause = "was built without CUDA"
    return cause and (
        f"This machine has an NVIDIA GPU, but PyTorch {torch.__version__} {cause}. "
        "https://pytorch.org/get-started/locally/ has builds for other drivers and GPUs."
    )


def _explain_missing_kernels(index: int | None) -> str | None:
    """Machine code (sm) runs within its major version, and PTX (compute) on any later GPU."""
    major, minor = torch.cuda.get_device_capability(index)
    architectures = torch.cuda.get_arch_list()
    for kind, digits in re.findall(r"(sm|compute)_(\d+)", " ".join(architectures)):
        built_for = divmod(int(digits), 10)
        if built_for <= (major, minor) and (kind == "compute" or built_for[0] == major):
            return None
    return f"has no kernels for its sm_{major}{minor}, only for {', '.join(architectures)}"


@cache
def has_nvidia_gpu() -> bool:
    if any(Path("/dev").glob("nvidia[0-9]*")):  # nvidia-smi fails after a driver update
        return True
    program = shutil.which("nvidia-smi")
    return bool(program and not subprocess.run([program, "-L"], capture_output=True).returncode)


def card_memory(device: str) -> int:
    """In bytes; 0 without a card."""
    has_card = device != "cpu" and torch.backends.cuda.is_built()
    return torch.cuda.get_device_properties(device).total_memory if has_card else 0


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    """`auto` is the fastest format that the hardware computes in natively."""
    if precision != "auto":
        return PRECISIONS[precision]
    if device.type == "cuda":
        is_current = device.index in (None, torch.cuda.current_device())
        with nullcontext() if is_current else torch.cuda.device(device.index):
            native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float16
    # oneDNN emulates bf16 on older CPUs, and ONEDNN_MAX_CPU_ISA may forbid it on newer ones.
    native = torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def training_dtype(cfg: CfgNode) -> torch.dtype:
    amp = cfg.SOLVER.AMP
    return choose_dtype(amp.PRECISION if amp.ENABLED else "fp32", torch.device(cfg.MODEL.DEVICE))


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    reduced = dtype != torch.float32
    return torch.autocast(device.type, dtype=dtype if reduced else None, enabled=reduced)


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """What a convolution or a matrix product would cast the tensor to."""
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a host tensor to the device without waiting for the device."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def inference_batch(device: torch.device, short_side: int) -> int:
    """Images a pass: enough to fill a GPU, and on a CPU few enough to stay near its cache."""
    pixels = 8 * 800**2 if device.type == "cuda" else 640**2
    return min(32, max(1, pixels // (short_side or 800) ** 2))


def batch_for_testing(cfg: CfgNode) -> int:
    device = torch.device(cfg.MODEL.DEVICE)
    return cfg.TEST.IMS_PER_BATCH or inference_batch(device, cfg.INPUT.MIN_SIZE_TEST)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def tune_cpu() -> None:
    """Two settings of the whole process, each worth a tenth of the time or more."""
    # A step has 200 kernels for each image shape, and oneDNN would keep 1,024 and compile the rest.
    for capacity in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(capacity, "8192")
    # glibc would map every large activation and fault it in anew.
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # option numbers from malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**30)
        libc.mallopt(mmap_threshold, 2**28)
