"""A detector's recall on validation images under changes of light, colour and camera.

Each row has the checkpoint's own threshold and an IoU of 0.5, without and with its novelty filter.
"""

import argparse
from pathlib import Path

import cv2
import numpy as np
from tabulate import tabulate

import detr_d2
from benchmarks.false_alarms import are_right, validation_records


def simulate_cheap_camera(rgb: np.ndarray) -> np.ndarray:
    blurred = cv2.GaussianBlur(rgb, (0, 0), max(rgb.shape) / 400)
    return cv2.imdecode(cv2.imencode(".jpg", blurred, [cv2.IMWRITE_JPEG_QUALITY, 30])[1], 1)


CHANGES = {
    "none": lambda rgb: rgb,
    "half the light": lambda rgb: rgb * 0.5,
    "warm tint": lambda rgb: rgb * [1.15, 1.0, 0.75],
    "noise, sigma 10": lambda rgb: rgb + np.random.default_rng(0).normal(0, 10, rgb.shape),
    "blur, JPEG 30": simulate_cheap_camera,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", type=Path, metavar="CHECKPOINT")
    parser.add_argument("dataset", type=Path, metavar="DATASET")
    parser.add_argument("--stride", type=int, default=1, help="use every n-th image")
    options = parser.parse_args()
    predictors = [detr_d2.Predictor(options.weights, novelty_filter=on) for on in (False, True)]
    records = list(validation_records(options.dataset, predictors[0]))[:: options.stride]
    object_count = sum(len(record["annotations"]) for record in records)
    images = [predictors[0].read(record["file_name"]) for record in records]
    rows = []
    for name, change in CHANGES.items():
        changed = [change(image).clip(0, 255).astype(np.uint8) for image in images]
        recalls, false_positives = [], []
        for predictor in predictors:
            pairs = zip(predictor(changed, "RGB"), records, strict=True)
            right = np.concatenate([are_right(out["instances"], record) for out, record in pairs])
            recalls.append(100 * right.sum() / object_count)
            false_positives.append((~right).sum())
        rows.append([name, *recalls, *false_positives])
    headers = ["change", "recall without", "with", "false positives without", "with"]
    print(tabulate(rows, headers, "pipe", floatfmt=".1f"))


if __name__ == "__main__":
    main()
