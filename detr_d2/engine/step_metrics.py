"""What a step measured, fetched from the device without waiting for it."""

from typing import TypedDict

import torch
import torch.distributed as dist
from detectron2.utils import comm
from torch import Tensor


class StepMetrics(TypedDict):
    iteration: int
    files: list[str]  # of all ranks
    scalars: dict[str, float]  # means over the ranks
    per_image: list[float]  # a loss for each of the files


class PendingMetrics:
    """One transfer for all of a step's numbers. It is read a step later, when it has arrived."""

    def __init__(
        self, iteration: int, files: list[str], scalars: dict[str, Tensor], per_image: Tensor
    ) -> None:
        self.iteration, self.files, self.names = iteration, files, list(scalars)
        values = torch.cat([torch.stack(list(scalars.values())), per_image])
        rows = [values]
        if comm.get_world_size() > 1:
            rows = [torch.empty_like(values) for _ in range(comm.get_world_size())]
            dist.all_gather(rows, values)
        self.values = torch.stack(rows).to("cpu", non_blocking=True)  # [ranks, scalars + images]
        stream = torch.cuda.current_stream(values.device) if values.is_cuda else None
        self.arrival = None if stream is None else stream.record_event()

    def read(self) -> StepMetrics:
        if self.arrival is not None:
            self.arrival.synchronize()
        means = self.values[:, : len(self.names)].mean(0).tolist()
        return StepMetrics(
            iteration=self.iteration,
            files=self.files,
            scalars=dict(zip(self.names, means, strict=True)),
            per_image=self.values[:, len(self.names) :].flatten().tolist(),
        )
