"""What a run's folder says about it."""

import json
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from detr_d2.errors import UserError
from detr_d2.files import read_json

History = dict[str, dict[int, float]]  # by figure, its value after each step

KINDS = ("bbox", "segm", "panoptic_seg")


@dataclass
class RunFiles:
    """Each is empty where the folder has no such file. Of several test sets, it is the first."""

    folder: Path
    results: dict[str, dict[str, float | None]]
    left_out: dict[str, int]
    history: History
    analysis: dict[str, Any]
    setup: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> Self:
        results, history = optional_json(folder / "results.json"), _read_history(folder)
        if not isinstance(results, dict):
            raise UserError(f"{folder / 'results.json'} holds no metrics. Give a run's OUTPUT_DIR.")
        if not (results or history):
            raise UserError(
                f"{folder} has no metrics.json or results.json. Give a run's OUTPUT_DIR."
            )
        if results and "bbox" not in results:
            results = next((one for one in results.values() if isinstance(one, dict)), {})
        return cls(
            folder,
            {kind: figures for kind, figures in results.items() if kind in KINDS},
            results.get("left_out", {}),
            history,
            optional_json(folder / "inference/analysis.json"),
            optional_json(folder / "inference/setup.json"),
        )


def optional_json(path: Path) -> Any:
    return read_json(path) if path.exists() else {}


def _read_history(folder: Path) -> History:
    """Steps that a resumed run repeated count once, and a line cut by a crash not at all."""
    history: History = defaultdict(dict)
    path = folder / "metrics.json"
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError, KeyError, TypeError):
            values = json.loads(line)
            step = values["iteration"] + 1
            for key, value in values.items():
                history[key][step] = value
    return {key: dict(sorted(points.items())) for key, points in history.items()}
