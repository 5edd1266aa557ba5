"""One piece of work, as both sides of a speed comparison get it, and how it is timed."""

import json
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode


@dataclass
class Work:
    kind: str  # train, predict, simclr or evaluate
    task: str  # boxes, masks or panoptic
    weights: str  # a folder in transformers' format, which both sides read
    labels: str
    batches: list[list[str]]  # image files
    warm_up: int  # this many batches come first, and are not timed
    sizes: list[int]  # the short side of each batch
    threshold: float
    device: str
    scratch: str
    variant: str = ""


def _convolution_flops(_: torch.Size, kernel: torch.Size, *rest: Any, out_shape: torch.Size) -> int:
    return 2 * out_shape.numel() * kernel[1:].numel()


_PACKED = {torch.ops.mkldnn._convolution_pointwise: _convolution_flops}
flop_counter = partial(FlopCounterMode, display=False, custom_mapping=_PACKED)
_counter = flop_counter()


def now(work: Work) -> float:
    """The clock. In the variant `count` it ticks in GFLOP, so a rate is of images a GFLOP."""
    if work.variant == "count":
        return _counter.get_total_flops() / 1e9
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def images_per_second(work: Work, steps: Iterable[object]) -> dict[str, float]:
    """`steps` yields once after each batch."""
    start, end = (
        now(work) for done, _ in enumerate(steps, 1) if done in (work.warm_up, len(work.batches))
    )
    return {"rate": sum(map(len, work.batches[work.warm_up :])) / (end - start)}


def serve(workers: dict[str, Callable[[Work], dict[str, float]]]) -> None:
    """Do the work in the file that the command line names, and print its figures last."""
    with open(sys.argv[1]) as file:
        work = Work(**json.load(file))
    with _counter if work.variant == "count" else nullcontext():
        figures = workers[work.kind](work)
    # getrusage would count the parent's peak too.
    on_host = 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    peak = torch.cuda.max_memory_allocated() if work.device == "cuda" else on_host
    print(json.dumps(figures | {"memory": peak / 2**30}))
