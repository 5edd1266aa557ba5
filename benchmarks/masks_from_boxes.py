"""Mask AP on balloon's true masks, after training on them and on SAM's masks of its boxes.

DATA holds the datasets that docs/accuracy.md lists. Both mask heads train on one frozen detector,
which has seen only the boxes, so that they differ in nothing but the masks.
"""

import argparse
import time
from functools import partial
from pathlib import Path

import numpy as np
from pycocotools import mask as coco_mask

from benchmarks.pretraining import ALONE, SIZES, fine_tune, run_name
from benchmarks.runs import FOLDER, table, train
from detr_d2.cli.main import main as detr_d2
from detr_d2.data.datasets.loading import load_data
from detr_d2.data.masks import record_rles
from detr_d2.files import read_json, write_json


def model_labelled(labels: Path) -> Path:
    """The labels, with SAM's masks in place of their own."""
    boxes, output = FOLDER / "balloon-boxes/annotations.json", FOLDER / "balloon-sam"
    if not (result := output / "train/annotations.json").exists():
        content = read_json(labels)
        for image in content["images"]:
            image["file_name"] = str(labels.parent / image["file_name"])
        for item in content["annotations"]:
            del item["segmentation"], item["area"]
        write_json(boxes, content)
        began = time.process_time()
        detr_d2(["convert", str(boxes), "--output", str(output), "--masks-from-boxes"])
        print(f"{(time.process_time() - began) / len(content['images']):.1f} CPU s an image")
    return result


def print_agreement(*files: Path) -> None:
    true, made = (
        [rle for record in load_data([str(file)], [], "masks").train for rle in record_rles(record)]
        for file in files
    )
    ious = np.array([coco_mask.iou([a], [b], [0]).item() for a, b in zip(true, made, strict=True)])
    print(f"Mean IoU {ious.mean():.3f}; {(ious > 0.75).mean():.1%} of {len(ious)} are above 0.75")


def train_on(balloon: Path, name: str, labels: Path, steps: int, seed: int) -> dict[str, float]:
    fine_tune(balloon.parent, "balloon", ALONE, seed)
    detector = FOLDER / run_name("balloon", "all", ALONE, 0, seed) / "model_final.pth"
    settings = {
        "MODEL.DETR.FROZEN_WEIGHTS": detector,
        "DATASETS.TRAIN": labels,
        "SOLVER.MAX_ITER": steps,
        "SOLVER.IMS_PER_BATCH": 2,
        "INPUT.MIN_SIZE_TRAIN": SIZES["balloon"],
        "SEED": seed,
    }
    flags = "--config-file", "detr_r50_masks_finetune"
    results = train(f"balloon-{name}-masks-{steps}-{seed}", balloon, settings, *flags)
    return {"box AP": results["bbox"]["AP"], "mask AP": results["segm"]["AP"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--only", default="", help="a pattern that row names must match")
    options = parser.parse_args()
    balloon = options.data.resolve() / "balloon"
    labels = {"true": balloon / "train/annotations.json"}
    labels["sam"] = model_labelled(labels["true"])
    print_agreement(*labels.values())
    rows = {name: partial(train_on, balloon, name, labels[name], options.steps) for name in labels}
    table(rows, options.seeds, options.only)


if __name__ == "__main__":
    main()
