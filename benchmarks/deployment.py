"""AP, time and size of a detector in each precision, exported, quantised or tiled."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from itertools import batched
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnxruntime
import torch
from detectron2.structures import Boxes, Instances
from PIL import Image

from detr_d2 import Predictor
from detr_d2.data.datasets.loading import load_data
from detr_d2.data.datasets.register import checked_sets
from detr_d2.data.images import read_image
from detr_d2.evaluation.evaluator import DetectionEvaluator
from detr_d2.export.onnx_model import export_onnx
from detr_d2.files import write_json
from detr_d2.modeling.batch import Sample
from detr_d2.modeling.operating_point import OperatingPoint

CELL, GRID = 640, 3


Detector = Callable[[Sample], dict[str, Any]]


def score(name: str, labels: Path, predictor: Predictor, detect: Detector | None = None) -> None:
    """The time leaves out reading and resizing."""
    data = load_data([], [str(labels)], "boxes", predictor.classes)
    records = data.tests[str(labels)]
    seconds = []
    with TemporaryDirectory() as scratch:
        evaluator = DetectionEvaluator(checked_sets(data, [])[str(labels)], Path(scratch))
        evaluator.operating_point = OperatingPoint()  # the detections are scored as they come
        for index, record in enumerate(records):
            sample = predictor.prepare(read_image(record["file_name"]))
            start = time.perf_counter()
            output = detect(sample) if detect else predictor.run([sample])[0]
            seconds.append(time.perf_counter() - start)
            evaluator.process([{"index": index}], [output])
        figures = evaluator.evaluate()["bbox"]
    cells = [f"{key} {figures[key]:.2f}" for key in ("AP", "APs", "APm", "APl")]
    print(name, *cells, f"{1000 * median(seconds):.1f} ms a photo", flush=True)


def onnx_detector(path: Path) -> Detector:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options)

    def detect(sample: Sample) -> dict[str, Instances]:
        images = sample["image"].permute(1, 2, 0)[None].numpy()
        scores, labels, boxes = (
            torch.from_numpy(x[0]) for x in session.run(None, {"images": images})
        )
        boxes = Boxes(boxes)
        boxes.scale(sample["width"] / images.shape[2], sample["height"] / images.shape[1])
        size = sample["height"], sample["width"]
        return {"instances": Instances(size, pred_boxes=boxes, scores=scores, pred_classes=labels)}

    return detect


def write_mosaics(labels: Path, folder: Path) -> Path:
    """Photos of up to CELL pixels, unscaled, on a grid."""
    data = load_data([], [str(labels)], "boxes")
    images, annotations = [], []
    for number, group in enumerate(batched(data.tests[str(labels)], GRID**2)):
        canvas = np.full((GRID * CELL, GRID * CELL, 3), 114, np.uint8)
        for place, record in enumerate(group):
            top, left = (CELL * value for value in divmod(place, GRID))
            canvas[top : top + record["height"], left : left + record["width"]] = read_image(
                record["file_name"]
            )
            for item in record["annotations"]:
                x0, y0, x1, y1 = item["bbox"]
                annotations.append(
                    item | {"image_id": number, "bbox": [x0 + left, y0 + top, x1 - x0, y1 - y0]}
                )
        Image.fromarray(canvas).save(folder / f"{number}.png", compress_level=1)
        images.append({"id": number, "file_name": f"{number}.png"})
    categories = [
        {"id": index, "name": category.name} for index, category in enumerate(data.classes)
    ]
    write_json(
        folder / "mosaics.json",
        {"images": images, "categories": categories, "annotations": annotations},
    )
    return folder / "mosaics.json"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("parts", nargs="+", choices=["fp32", "bf16", "onnx", "int8", "symmetric", "tiles"])
    add("--weights", default="hf://facebook/detr-resnet-50")
    add("--labels", type=Path, required=True)
    add("--calibration", help="a folder of other photos, for int8")
    add("--precision", default="fp32", help="of PyTorch, for tiles")
    options = parser.parse_args()
    load = partial(Predictor, options.weights, threshold=0)
    with TemporaryDirectory() as scratch:
        for part in options.parts:
            if part in ("fp32", "bf16"):
                score(part, options.labels, load(precision=part))
            elif part == "tiles":
                mosaics = write_mosaics(options.labels, Path(scratch))
                for name, tile in {"whole": 0, "tiled": 480}.items():
                    score(name, mosaics, load(tile=tile, precision=options.precision))
            else:
                path = Path(scratch, "detr.onnx")
                calibration = None if part == "onnx" else options.calibration
                export_onnx(options.weights, path, calibration, symmetric=part == "symmetric")
                name = f"{part}, {path.stat().st_size / 1e6:.1f} MB:"
                score(name, options.labels, load(), onnx_detector(path))


if __name__ == "__main__":
    main()
