"""The accuracy tables of the docs. DATA holds the datasets that docs/accuracy.md lists."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.runs import FOLDER, run, table, train
from benchmarks.subsets import first_images
from benchmarks.techniques import technique_rows, write_copy
from detr_d2.data.datasets.loading import load_data
from detr_d2.data.images import read_image
from detr_d2.data.scenes import write_scenes

Rows = dict[str, Callable[[int], dict[str, float]]]

SIZES = {"bccd": 240, "balloon": 240, "groceries": 224, "roboflow_rbc": 256, "coins": 240}
SMALL = "detr_r50_small_finetune"
# The paper's settings at a constant rate, as tutorials fine-tune DETR.
STOCK = {
    "MODEL.DETR.CLASS_LOSS": "softmax",
    "MODEL.DETR.REGION_HEAD": False,
    "MODEL.DETR.BOX_REFINER": False,
    "MODEL.DETR.CROWD_SIZE": 0,
    "MODEL.DETR.DROPOUT": 0.1,
    "MODEL.RESNETS.RES5_DILATION": 1,
    "SOLVER.BASE_LR": 1e-4,
    "SOLVER.BACKBONE_MULTIPLIER": 0.1,
    "SOLVER.CLASS_HEAD_MULTIPLIER": 1,
    "SOLVER.WARMUP_ITERS": 0,
    "SOLVER.STEPS": (),
    "SOLVER.EMA_DECAY": 0,
}


def boxes(
    data: Path,
    name: str,
    label: str,
    steps: int,
    settings: dict[str, Any],
    seed: int,
    *flags: object,
) -> dict[str, float]:
    common = {"INPUT.MIN_SIZE_TRAIN": SIZES[name], "SOLVER.MAX_ITER": steps, "SEED": seed}
    if name == "groceries":
        common["DATASETS.TRAIN"] = data / "groceries/train/annotations_250.json"
    results = train(f"{name}-{label}-{steps}-{seed}", data / name, common | settings, *flags)
    return {"AP": results["bbox"]["AP"], "seconds": results["seconds"]}


def training_photos(data: Path, name: str) -> Path:
    """bccd keeps both splits in one folder, and pretraining must not see validation images."""
    if name != "bccd":
        return data / name / "train"
    if not (folder := FOLDER / "bccd-photos").exists():
        folder.mkdir(parents=True)
        for stem in (data / "bccd/ImageSets/Main/train.txt").read_text().split():
            (folder / f"{stem}.jpg").symlink_to(data / f"bccd/JPEGImages/{stem}.jpg")
    return folder


def recipe(data: Path) -> Rows:
    rows: Rows = {}
    for name in ("bccd", "balloon", "groceries", "roboflow_rbc"):
        rows[f"{name} stock 400"] = partial(boxes, data, name, "stock", 400, STOCK)
        for steps in (50, 100) if name == "bccd" else (70,):
            rows[f"{name} default {steps}"] = partial(boxes, data, name, "default", steps, {})
    return rows


def defaults(data: Path) -> Rows:
    """The recipe for boxes and masks, the README's two commands, and the small model."""

    def balloon_masks(steps: int, seed: int) -> dict[str, float]:
        settings = {"INPUT.MIN_SIZE_TRAIN": 320, "SOLVER.IMS_PER_BATCH": 2, "MODEL.MASK_ON": True}
        settings |= {"SOLVER.MAX_ITER": steps, "SEED": seed}
        results = train(f"balloon-masks-{steps}-{seed}", data / "balloon", settings)
        return {"box AP": results["bbox"]["AP"], "mask AP": results["segm"]["AP"]}

    def two_commands(seed: int) -> dict[str, float]:
        run("balloon-distilled", "pretrain", "--images", data / "balloon/train", settings={})
        settings = {"MODEL.WEIGHTS": FOLDER / "balloon-distilled/backbone.pth", "SEED": seed}
        return {"AP": train(f"balloon-readme-{seed}", data / "balloon", settings)["bbox"]["AP"]}

    def small(name: str, steps: int, settings: dict[str, Any], seed: int) -> dict[str, float]:
        return boxes(data, name, "small", steps, settings, seed, "--config-file", SMALL)

    few_coins = {"DATASETS.TRAIN": data / "coins/train/annotations_40.json"}
    return {
        "bccd 400": partial(boxes, data, "bccd", "default", 400, {}),
        "balloon, two commands": two_commands,
        **{f"balloon masks {steps}": partial(balloon_masks, steps) for steps in (200, 600)},
        "coins small 300": partial(small, "coins", 300, few_coins),
        "bccd small 400": partial(small, "bccd", 400, {}),
    }


def unlabeled(data: Path) -> Rows:
    return {
        "bccd, 20 labelled": partial(few_cells, data, False),
        "bccd, 20 labelled, self-training": partial(few_cells, data, True),
        "balloon masks, short": partial(few_balloons, data, 240, False),
        "balloon masks, short, self-training": partial(few_balloons, data, 240, True),
        "balloon masks, default length": partial(few_balloons, data, 0, False),
        "balloon masks, default length, self-training": partial(few_balloons, data, 0, True),
    }


def few_cells(data: Path, taught: bool, seed: int) -> dict[str, float]:
    """Crowded images of several classes, where the classes are easy and the boxes are not."""
    labels = write_copy(data / "bccd", "train", "train", None)
    few = first_images(labels, FOLDER / f"bccd-20-{taught}-{seed}/labels.json", 20)
    flags = ["--unlabeled", labels.parent] * taught
    name = "few-taught" if taught else "few"
    return boxes(data, "bccd", name, 300, {"DATASETS.TRAIN": few}, seed, *flags)


def few_balloons(data: Path, steps: int, taught: bool, seed: int) -> dict[str, float]:
    """12 labelled images of one class, so there are no classes to spread."""
    photos, name = data / "balloon/train", f"balloon-12-{steps}-{taught}-{seed}"
    settings = {
        "DATASETS.TRAIN": first_images(photos / "annotations.json", FOLDER / name / "few.json", 12),
        "INPUT.MIN_SIZE_TRAIN": SIZES["balloon"],
        "SOLVER.IMS_PER_BATCH": 2,
        "SEED": seed,
    } | ({"SOLVER.MAX_ITER": steps} if steps else {})
    flags = ["--config-file", "detr_r50_masks_finetune", *["--unlabeled", photos] * taught]
    results = train(name, data / "balloon", settings, *flags)
    return {"box AP": results["bbox"]["AP"], "mask AP": results["segm"]["AP"]}


@torch.no_grad()
def neighbour_accuracy(data: Path, weights: Path) -> float:
    """Each validation photo of groceries takes the class of its 20 nearest training photos."""
    from detr_d2.checkpoint.loading import load_weights
    from detr_d2.checkpoint.weights import read_weights
    from detr_d2.config.loading import load_config
    from detr_d2.modeling.build import build_model
    from detr_d2.pretraining.simclr import SimCLR

    model: SimCLR = build_model(load_config("simclr_r50"))
    load_weights(model, [read_weights(str(weights))], [])
    sides = []
    for split in ("train", "val"):
        records = load_data(
            [str(data / "groceries" / split / "annotations.json")], [], "boxes"
        ).train
        records = [record for record in records if record["annotations"]]
        pictures = (
            torch.tensor(read_image(r["file_name"])).permute(2, 0, 1)[None].float() for r in records
        )
        images = torch.cat([F.interpolate(picture, 64, mode="area") for picture in pictures])
        features = torch.cat(
            [model.eval().embed(part.to(model.device)).cpu() for part in images.split(128)]
        )
        sides.append(
            (features, torch.tensor([r["annotations"][0]["category_id"] for r in records]))
        )
    (known, labels), (asked, answers) = sides
    votes = labels[(asked @ known.T).topk(20).indices].mode().values
    return 100 * float(np.mean((votes == answers).numpy()))


def scratch(data: Path) -> Rows:
    def pretrained(steps: int, rate: float, seed: int) -> dict[str, float]:
        name = f"groceries-scratch-{steps}-{seed}"
        settings = {
            "SIMCLR.INPUT_SIZE": 64,
            "SOLVER.IMS_PER_BATCH": 32,
            "SOLVER.BASE_LR": rate,
            "SEED": seed,
        }
        words = ["pretrain", "--config-file", "simclr_r50", "--images", data / "groceries/train"]
        run(name, *words, settings=settings | {"SOLVER.MAX_ITER": steps})
        return {"accuracy": neighbour_accuracy(data, FOLDER / name / "backbone.pth")}

    # At a rate of 0 the weights stay random, and batch norm gets its statistics.
    return {"SimCLR": partial(pretrained, 600, 0.42), "random": partial(pretrained, 30, 0.0)}


def segmentation(data: Path) -> Rows:
    def figures(
        name: str, folder: Path, config: str, settings: dict[str, Any], seed: int
    ) -> dict[str, float]:
        settings = settings | {"SOLVER.IMS_PER_BATCH": 2, "SEED": seed}
        results = train(
            f"{name}-{seed}", folder, settings, "--config-file", f"detr_r50_{config}_finetune"
        )
        quality = {"PQ": results["panoptic_seg"]["PQ"]} if config == "panoptic" else {}
        return {"box AP": results["bbox"]["AP"], "mask AP": results["segm"]["AP"], **quality}

    if not (FOLDER / "scenes/val/panoptic.json").exists():
        write_scenes(FOLDER / "scenes/train", 160, seed=1)
        write_scenes(FOLDER / "scenes/val", 40, seed=2)
    three = data / "coco_panoptic/annotations/panoptic_val2017.json"
    same = {"DATASETS.TRAIN": three, "DATASETS.TEST": three, "TEST.SCORE_SEEN_IMAGES": True}
    jobs = {
        "balloon": (data / "balloon", "masks", 320, 600, {}),
        "scenes": (FOLDER / "scenes", "panoptic", 192, 300, {}),
        "coco_panoptic": (data / "coco_panoptic", "panoptic", 256, 500, same),
    }
    return {
        name: partial(
            figures,
            f"{name}-{config}",
            folder,
            config,
            more | {"INPUT.MIN_SIZE_TRAIN": size, "SOLVER.MAX_ITER": steps},
        )
        for name, (folder, config, size, steps, more) in jobs.items()
    }


def techniques(data: Path) -> Rows:
    return technique_rows(data / "bccd")


TABLES = {f.__name__: f for f in (recipe, defaults, unlabeled, scratch, segmentation, techniques)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("tables", nargs="+", choices=TABLES)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--only", default="", help="a pattern that row names must match")
    options = parser.parse_args()
    rows = {
        f"{name}: {label}": row
        for name in options.tables
        for label, row in TABLES[name](options.data.resolve()).items()
    }
    table(rows, options.seeds, options.only)


if __name__ == "__main__":
    main()
