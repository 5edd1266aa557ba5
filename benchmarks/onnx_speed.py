"""Exported models side by side: they take turns on one thread, so that all meet the same load."""

import argparse
import time
from pathlib import Path
from statistics import median

import numpy as np
import onnxruntime

ROUNDS = 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE.onnx")
    parser.add_argument("--size", type=int, nargs=2, default=(240, 320), metavar=("H", "W"))
    arguments = parser.parse_args()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    sessions = {file: onnxruntime.InferenceSession(file, options) for file in arguments.files}
    images = np.random.default_rng(0).integers(256, size=(1, *arguments.size, 3), dtype=np.uint8)
    seconds: dict[Path, list[float]] = {file: [] for file in sessions}
    for _ in range(ROUNDS):
        for file, session in sessions.items():
            start = time.perf_counter()
            session.run(None, {"images": images})
            seconds[file].append(time.perf_counter() - start)
    for file, times in seconds.items():
        print(
            f"| {file.name} | {file.stat().st_size / 1e6:.0f} MB | {1e3 * median(times):.0f} ms |"
        )


if __name__ == "__main__":
    main()
