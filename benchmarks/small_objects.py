"""AP and CPU time where objects are small: on generated photos, and on a dataset of your choice."""

import argparse
from contextlib import chdir
from pathlib import Path
from typing import Any

from benchmarks.runs import FOLDER, train
from detr_d2.data.scenes import write_small_objects

PHOTO_SIZE, OBJECTS, CROWD, GENERATED_STEPS = (2000, 3000), 25, 1000, 100
GENERATED = ("generated", "masks", "crowd")


def row(name: str, data: Path, seed: int, settings: dict[str, Any]) -> None:
    folder = f"{data.name}-{name}-{settings.get('SOLVER.MAX_ITER', 0)}-{seed}"
    results = train(folder, data, settings | {"SEED": seed})
    cells = [
        f"{kind} AP {results[kind]['AP']:.1f}, AP50 {results[kind]['AP50']:.1f}"
        for kind in ("bbox", "segm")
        if kind in results
    ]
    print(f"| {folder} | {' | '.join(cells)} | {results['cpu_seconds']:.0f} CPU s |", flush=True)


def generated(seed: int, part: str) -> None:
    objects = CROWD if part == "crowd" else OBJECTS
    data = FOLDER / f"fields-{objects}"
    for number, (split, count) in enumerate({"train": 12, "val": 4}.items(), 1):
        write_small_objects(data / split, count, number, PHOTO_SIZE, objects)
    row(part, data, seed, {"SOLVER.MAX_ITER": GENERATED_STEPS, "MODEL.MASK_ON": part == "masks"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=[*GENERATED, "default", "baseline"])
    parser.add_argument("--data", type=Path, help="a dataset, for default and baseline")
    parser.add_argument("--baseline", type=Path, help="a checkout of another version")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for part in options.parts:
        if part in GENERATED:
            generated(options.seed, part)
        elif not options.data or (part == "baseline" and not options.baseline):
            parser.error("default needs --data, and baseline --baseline too")
        elif part == "default":
            row("default", options.data.resolve(), options.seed, {})
        else:
            data = options.data.resolve()
            with chdir(options.baseline):
                row("baseline", data, options.seed, {})


if __name__ == "__main__":
    main()
