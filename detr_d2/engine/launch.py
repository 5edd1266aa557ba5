"""Several processes: by Detectron2's launch flags or by torchrun, on GPUs or on a CPU."""

import os
import signal
import socket
import sys
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import NoReturn

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from detectron2.utils import comm
from torch import Tensor, nn
from torch.distributed.nn import all_reduce
from tqdm import tqdm

from detr_d2.device import usable_cores
from detr_d2.errors import Interrupted, UserError
from detr_d2.interrupts import heeded_signals

_TIMEOUT = timedelta(hours=1)  # of a collective: one rank may fit or evaluate alone for long


@dataclass(frozen=True)
class Cluster:
    """Detectron2's `--num-gpus`, `--num-machines`, `--machine-rank` and `--dist-url`."""

    processes: int = 1
    machines: int = 1
    machine_rank: int = 0
    url: str = "auto"


def launch(job: Callable[[], None], cluster: Cluster, device: str) -> None:
    """Detectron2's own `launch` needs NCCL and does not know torchrun."""
    under_torchrun = "LOCAL_RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1
    if ":" in device and (under_torchrun or cluster.processes * cluster.machines > 1):
        raise UserError(
            f"MODEL.DEVICE {device} would put all processes on one card. Leave it out, and choose "
            "the cards with CUDA_VISIBLE_DEVICES."
        )
    if under_torchrun:
        ranks = [int(os.environ[name]) for name in ("LOCAL_RANK", "RANK", "WORLD_SIZE")]
        return _join(job, device, "env://", *ranks)
    if cluster.processes < 1 or not 0 <= cluster.machine_rank < cluster.machines:
        raise UserError("--num-gpus must be at least 1, and --machine-rank below --num-machines.")
    if cluster.processes * cluster.machines == 1:
        return job()
    if device != "cpu" and cluster.processes > (present := torch.cuda.device_count()):
        raise UserError(f"--num-gpus is {cluster.processes}, but this machine has {present}.")
    url = cluster.url
    if url == "auto":
        if cluster.machines > 1:
            raise UserError("Several machines need --dist-url tcp://FIRST_MACHINE:PORT.")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            url = f"tcp://127.0.0.1:{probe.getsockname()[1]}"

    ranks = mp.start_processes(_spawned, (job, cluster, device, url), cluster.processes, join=False)

    def pass_on(*_: object) -> None:
        for process in ranks.processes:
            process.terminate()  # SIGTERM, on which a rank saves and stops

    for number in heeded_signals():
        signal.signal(number, pass_on)
    try:
        while not ranks.join(grace_period=30):
            pass
    except mp.ProcessExitedException as error:  # the rank has said why
        sys.exit(abs(error.exit_code))


def _spawned(
    local_rank: int, job: Callable[[], None], cluster: Cluster, device: str, url: str
) -> None:
    torch.set_num_threads(max(1, usable_cores() // cluster.processes))
    rank = cluster.machine_rank * cluster.processes + local_rank
    _join(job, device, url, local_rank, rank, cluster.processes * cluster.machines)


def _join(
    job: Callable[[], None], device: str, url: str, local_rank: int, rank: int, ranks: int
) -> None:
    if device != "cpu":
        torch.cuda.set_device(local_rank)
    backend = "gloo" if device == "cpu" else "nccl"
    dist.init_process_group(backend, url, _TIMEOUT, ranks, rank)
    warnings.filterwarnings("ignore", "TypedStorage is deprecated", module="detectron2")
    _create_detectron2_groups(rank - local_rank)
    tqdm.set_lock(threading.RLock())  # its own is a named semaphore, which `_leave` would leak
    try:
        job()
    except (UserError, OSError) as error:
        print(f"Error (rank {rank}): {error}", file=sys.stderr)
        _leave(2)  # the other ranks may be in a collective, and would never join a clean exit
    except Interrupted as stop:
        _leave(stop.exit_status)
    dist.destroy_process_group()
    _leave(0)


def _create_detectron2_groups(first_local_rank: int) -> None:
    """The groups behind `comm.all_gather` and `comm.get_local_rank`, with our timeout.

    `first_local_rank` is the global rank of this machine's first process. Detectron2 0.6 has no
    public way to set either group.
    """
    host_group = dist.new_group(backend="gloo", timeout=_TIMEOUT)
    comm._get_global_gloo_group = lambda: host_group
    machines = comm.all_gather(first_local_rank)  # by rank; torchrun allows unequal machines
    local_ranks = [
        [rank for rank, owner in enumerate(machines) if owner == machine]
        for machine in sorted(set(machines))
    ]
    comm._LOCAL_PROCESS_GROUP, _ = dist.new_subgroups_by_enumeration(local_ranks, _TIMEOUT)


def _leave(status: int) -> NoReturn:
    """Exit without the interpreter's teardown, in which a gloo thread that frees a tensor aborts.

    Detectron2 caches the process group, so destroying it does not stop those threads.
    """
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


class _HostSyncBatchNorm(nn.BatchNorm2d):
    """torch's refuses a CPU, and Detectron2's takes only maps, in their own precision."""

    def forward(self, x: Tensor) -> Tensor:
        maps = (x if x.dim() == 4 else x[:, :, None, None]).float()
        if not self.training or self.running_mean is None or self.running_var is None:
            return super().forward(maps).reshape(x.shape).to(x.dtype)
        ranks = dist.get_world_size()
        centred = maps - (mean := all_reduce(maps.mean((0, 2, 3))) / ranks)[:, None, None]
        variance = all_reduce(centred.square().mean((0, 2, 3))) / ranks
        count = ranks * maps[:, 0].numel()
        self.running_mean.lerp_(mean.detach(), self.momentum or 0.1)
        self.running_var.lerp_(variance.detach() * count / (count - 1), self.momentum or 0.1)
        scale = self.weight * (variance + self.eps).rsqrt()
        return (
            (centred * scale[:, None, None] + self.bias[:, None, None]).reshape(x.shape).to(x.dtype)
        )


def share_batch_norm(model: nn.Module, device: torch.device) -> None:
    """Take batch statistics over all ranks, so that they compute what one process would."""
    if device.type == "cuda":
        nn.SyncBatchNorm.convert_sync_batchnorm(model)
        return
    for parent in list(model.modules()):
        for name, norm in parent.named_children():
            if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d | nn.SyncBatchNorm):
                shared = _HostSyncBatchNorm(norm.num_features, norm.eps, norm.momentum)
                shared.load_state_dict(norm.state_dict())
                for new, old in zip(shared.parameters(), norm.parameters(), strict=True):
                    new.requires_grad_(old.requires_grad)
                setattr(parent, name, shared)
