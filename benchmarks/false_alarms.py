"""What users of a trained detector get. DATA holds the datasets that docs/accuracy.md lists.

`alarms` counts a balloon detector's false alarms in COCO's photos, at equal recall on its own.
`cost` prints the AP and the work of a prediction with and without the novelty filter.
`calibration` judges a run's scores on validation images that they were not calibrated on.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.structures import Instances
from tabulate import tabulate
from torchvision.ops import box_iou

import detr_d2
from benchmarks.runs import FOLDER, train
from benchmarks.work import flop_counter
from detr_d2.data.datasets.entries import find_splits
from detr_d2.data.datasets.loading import Records, load_data
from detr_d2.data.datasets.records import Record
from detr_d2.modeling.calibration import Calibration

WITH_A_BALLOON = "000000005001.jpg"
NEGATIVES, FOLDS = 30, 5
LOWEST = 0.001


def validation_records(dataset: Path, predictor: detr_d2.Predictor) -> Records:
    (entry,) = find_splits([dataset], "boxes").splits["val"]
    return load_data([], [entry], "boxes", predictor.classes).tests[entry]


def are_right(found: Instances, record: Record) -> np.ndarray:
    """At an IoU of 0.5, with each object going to the best detection of it."""
    objects = record["annotations"]
    boxes = torch.tensor([item["bbox"] for item in objects]).reshape(-1, 4)
    labels = torch.tensor([item["category_id"] for item in objects])
    ious = box_iou(found.pred_boxes.tensor, boxes) * (found.pred_classes[:, None] == labels)
    right = np.zeros(len(found), bool)
    for index, row in enumerate(ious):
        if (row >= 0.5).any():
            right[index], ious[:, row.argmax()] = True, 0
    return right


def judged(predictor: detr_d2.Predictor, dataset: Path) -> list[np.ndarray]:
    """The scores of its detections on validation, whether they are right, and their images."""
    parts = []
    for image, record in enumerate(validation_records(dataset, predictor)):
        found = predictor(record["file_name"], threshold=LOWEST)["instances"].to("cpu")
        parts.append((found.scores.numpy(), are_right(found, record), np.full(len(found), image)))
    return [np.concatenate(column) for column in zip(*parts, strict=True)]


def print_alarms(data: Path, steps: int, seed: int) -> None:
    photos = [p for p in sorted(data.glob("coco_val/val2017/*")) if p.name != WITH_A_BALLOON]
    folder = FOLDER / "balloon-negatives"
    folder.mkdir(parents=True, exist_ok=True)
    for photo in (negatives := photos[::2][:NEGATIVES]):
        if not (folder / photo.name).exists():
            (folder / photo.name).symlink_to(photo)
    others = [photo for photo in photos if photo not in negatives]
    settings = {"INPUT.MIN_SIZE_TRAIN": 240, "SOLVER.MAX_ITER": steps, "SEED": seed}
    settings["MODEL.DETR.NOVELTY_FILTER"] = True
    plain, trained = f"balloon-plain-{steps}-{seed}", f"balloon-negatives-{steps}-{seed}"
    train(plain, data / "balloon", settings)
    train(trained, data / "balloon", settings, "--negatives", folder)

    rows, recalls = [], []
    for label, name, has_filter, sets in [
        ("neither (default)", plain, False, (photos, others)),
        ("novelty filter", plain, True, (photos, others)),
        ("negatives alone", trained, False, (others,)),
        ("both", trained, True, (others,)),
    ]:
        weights = FOLDER / name / "model_final.pth"
        predictor = detr_d2.Predictor(weights, novelty_filter=has_filter, precision="auto")
        scores, right, _ = judged(predictor, data / "balloon")
        hits = np.append(np.sort(scores[right])[::-1], np.full(100, np.nan))
        if not recalls:  # that of the first row at its best F1, and some below and above it
            objects = len(validation_records(data / "balloon", predictor).labels)
            order = np.argsort(-scores)
            f1 = right[order].cumsum() / (np.arange(1, len(order) + 1) + objects)
            recalls = [int(right[order][: f1.argmax() + 1].sum()) + more for more in range(-4, 3)]
        outputs = predictor(sets[0], threshold=LOWEST)
        by_photo = dict(zip(sets[0], (one["instances"].scores for one in outputs), strict=True))
        for chosen in sets:
            alarms = torch.cat([by_photo[photo] for photo in chosen]).cpu().numpy()
            limits = [hits[recall - 1] for recall in recalls]
            counts = [None if np.isnan(limit) else (alarms >= limit).sum() for limit in limits]
            own = (
                f"{(alarms >= predictor.threshold).sum()} at {(hits >= predictor.threshold).sum()}"
            )
            rows.append([label, len(chosen), *counts, own])
    headers = ["", "photos", *(f"{recall} of {objects}" for recall in recalls), "own threshold"]
    print(tabulate(sorted(rows, key=lambda row: -row[1]), headers, "pipe", missingval="-"))


def print_cost(weights: Path, dataset: Path) -> None:
    for has_filter in (False, True):
        overrides: dict[str, Any] = {"MODEL.DETR.NOVELTY_FILTER": has_filter}
        overrides["TEST.PRECISION"] = "auto"
        figures = detr_d2.evaluate(weights, dataset, overrides=overrides)["bbox"]
        predictor = detr_d2.Predictor(weights, novelty_filter=has_filter, device="cpu")
        photo = predictor.read(validation_records(dataset, predictor)[0]["file_name"])
        with flop_counter() as counter:
            predictor(photo, "RGB")
        print(
            f"| filter {'on' if has_filter else 'off'} | AP {figures['AP']:.1f} | "
            f"AP50 {figures['AP50']:.1f} | {counter.get_total_flops() / 1e9:.1f} GFLOPs a photo |"
        )


def print_calibration(weights: Path, dataset: Path) -> None:
    predictor = detr_d2.Predictor(weights, calibrated=False, precision="auto")
    raw, right, images = judged(predictor, dataset)
    calibrated = np.empty_like(raw)
    for is_held in (images % FOLDS == fold for fold in range(FOLDS)):
        calibration = Calibration.fit(raw[~is_held], right[~is_held], np.ones((~is_held).sum()))
        calibrated[is_held] = calibration(torch.from_numpy(raw[is_held])).numpy()
    levels = (0.3, 0.5, 0.7, 0.9)
    rows = [
        [label, *(f"{right[near].sum()} of {near.sum()}" for near in _near(scores, levels))]
        for label, scores in (("raw", raw), ("calibrated", calibrated))
    ]
    print(tabulate(rows, ["right at", *(f"{level} ± 0.05" for level in levels)], "pipe"))


def _near(scores: np.ndarray, levels: tuple[float, ...]) -> list[np.ndarray]:
    return [abs(scores - level) < 0.05 for level in levels]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    tables = parser.add_subparsers(dest="table", required=True)
    alarms = tables.add_parser("alarms")
    alarms.add_argument("data", type=Path, metavar="DATA")
    alarms.add_argument("--steps", type=int, default=300)
    alarms.add_argument("--seed", type=int, default=1)
    for name in ("cost", "calibration"):
        table = tables.add_parser(name)
        table.add_argument("weights", type=Path, metavar="CHECKPOINT")
        table.add_argument("dataset", type=Path, metavar="DATASET")
    options = parser.parse_args()
    if options.table == "alarms":
        print_alarms(options.data.resolve(), options.steps, options.seed)
    else:
        show = print_cost if options.table == "cost" else print_calibration
        show(options.weights, options.dataset)


if __name__ == "__main__":
    main()
