"""Runs of the real programs for the accuracy tables, two at a time on a CPU.

Runs, and all that is derived from them, are reused only while the code is unchanged.
"""

import hashlib
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distributions
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from filelock import FileLock

import detr_d2
from detr_d2.files import compute_digest, read_json, write_json

_PACKAGE = Path(detr_d2.__file__).parent
SOURCE_DIRECTORIES = [_PACKAGE, _PACKAGE.with_name("configs"), Path(__file__).parent]
_LIBRARIES = {"detectron2", "hotcoco", "lightly", "torch", "torchvision", "transformers"}


def compute_code_digest() -> str:
    """Of the package, its configs, the benchmarks, and the versions of the main libraries."""
    lines = sorted(
        {f"{one.name} {one.version}" for one in distributions() if one.name in _LIBRARIES}
    )
    for directory in SOURCE_DIRECTORIES:
        for path in sorted([*directory.rglob("*.py"), *directory.rglob("*.yaml")]):
            lines.append(f"{path.relative_to(directory.parent)} {compute_digest(path)}")
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:12]


FOLDER = Path("output/benchmarks", compute_code_digest())
LEAN = {
    "TEST.EVALUATIONS": 0,
    "TEST.LOSS_IMAGES": 0,
    "SOLVER.CHECKPOINT_PERIOD": 0,
    "TEST.PRECISION": "auto",
}
LANES = 1 if torch.cuda.is_available() else 2


def run(name: str, *words: object, settings: dict[str, Any]) -> dict[str, Any]:
    """results.json, with `seconds` and `cpu_seconds` for the whole command.

    Delete a run's folder to repeat it.
    """
    folder = FOLDER / name
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".turn"):  # rows share runs
        if (folder / "done.json").exists():
            return read_json(folder / "done.json")
        _check_code_unchanged()
        pairs = [
            word for pair in (LEAN | settings | {"OUTPUT_DIR": folder}).items() for word in pair
        ]
        command = [sys.executable, "-m", "detr_d2", *map(str, [*words, "--resume", *pairs])]
        threads = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // LANES))}
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | threads) as job:
            _, status, usage = os.wait4(job.pid, 0)
        if status:
            raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
        results = read_json(folder / "results.json") if (folder / "results.json").exists() else {}
        results["cpu_seconds"] = usage.ru_utime + usage.ru_stime
        write_json(folder / "done.json", results | {"seconds": time.perf_counter() - start})
        for path in [*folder.glob("model_0*.pth"), *folder.glob("model_best.pth")]:
            path.unlink()
    return read_json(folder / "done.json")


def _check_code_unchanged() -> None:
    """Each run is a new process, which would put results of the new code under the old digest."""
    if (digest := compute_code_digest()) != FOLDER.name:
        raise RuntimeError(f"The code digest changed from {FOLDER.name} to {digest}. Start again.")


def train(name: str, data: Path, settings: dict[str, Any], *flags: object) -> dict[str, Any]:
    return run(name, "train", "--data", data, *flags, settings=settings)


def evaluate(
    name: str, model: str, labels: Path, settings: dict[str, Any] | None = None
) -> dict[str, Any]:
    chosen = {"MODEL.WEIGHTS": FOLDER / model / "model_final.pth", "DATASETS.TEST": labels}
    return run(name, "train", "--eval-only", settings=chosen | (settings or {}))


def table(
    rows: dict[str, Callable[[int], dict[str, float]]], seeds: Iterable[int], only: str
) -> None:
    """Prints each row's figures as a mean, with each seed's value after it."""
    with ThreadPoolExecutor(LANES) as pool:
        chosen = {name: row for name, row in rows.items() if re.search(only, name)}
        jobs = {name: [pool.submit(row, seed) for seed in seeds] for name, row in chosen.items()}
        for name, futures in jobs.items():
            results, cells = [future.result() for future in futures], []
            for key in results[0]:
                values = [result[key] for result in results]
                each = (
                    f" ({', '.join(f'{value:.1f}' for value in values)})" if len(values) > 1 else ""
                )
                cells.append(f"{key} {mean(values):.1f}{each}")
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
