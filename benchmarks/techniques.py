"""Each field technique against the same run without it, in the condition that it is meant for."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

from benchmarks.runs import FOLDER, evaluate, train
from detr_d2.data.datasets.loading import load_data
from detr_d2.data.images import read_image
from detr_d2.data.transforms.photometric import add_gaussian, add_salt_pepper
from detr_d2.files import read_json, write_json

STEPS, WRONG_IMAGES = 50, 10
Change = Callable[[np.ndarray, list[dict[str, Any]], np.random.Generator], np.ndarray]


def noisy(image: np.ndarray, _: Any, rng: np.random.Generator) -> np.ndarray:
    return add_salt_pepper(add_gaussian(image, 20, rng), 0.02, rng)


def occluded(
    image: np.ndarray, objects: list[dict[str, Any]], rng: np.random.Generator
) -> np.ndarray:
    """A grey patch hides a quarter of each object's box."""
    for x, y, width, height in (item["bbox"] for item in objects):
        left, top = int(x + rng.random() * width / 2), int(y + rng.random() * height / 2)
        image[top : top + int(height / 2), left : left + int(width / 2)] = 128
    return image


def write_copy(bccd: Path, split: str, name: str, change: Change | None) -> Path:
    """A split at the training size, as COCO JSON, after a change to its images."""
    path, rng = FOLDER / f"bccd-{name}" / "annotations.json", np.random.default_rng(0)
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    data, images, annotations = (
        load_data([str(bccd / f"ImageSets/Main/{split}.txt")], [], "boxes"),
        [],
        [],
    )
    for number, record in enumerate(data.train):
        image = cv2.resize(
            read_image(record["file_name"]), None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA
        )
        objects = []
        for item in record["annotations"]:
            x0, y0, x1, y1 = (value / 2 for value in item["bbox"])
            objects.append(
                {
                    "image_id": number,
                    "category_id": item["category_id"],
                    "bbox": [x0, y0, x1 - x0, y1 - y0],
                }
            )
        Image.fromarray(change(image, objects, rng) if change else image).save(
            path.with_name(f"{number}.png")
        )
        images.append({"id": number, "file_name": f"{number}.png"})
        annotations += objects
    categories = [
        {"id": index, "name": category.name} for index, category in enumerate(data.classes)
    ]
    write_json(path, {"images": images, "categories": categories, "annotations": annotations})
    return path


def plant_errors(labels: Path, seed: int) -> tuple[Path, set[str]]:
    """One object in each of a few images gets another class."""
    content, rng = read_json(labels), np.random.default_rng(seed)
    chosen = rng.choice(len(content["images"]), WRONG_IMAGES, replace=False)
    for image in chosen:
        item = rng.choice([item for item in content["annotations"] if item["image_id"] == image])
        item["category_id"] = int(item["category_id"] + rng.integers(1, 3)) % 3
    write_json(path := labels.with_name(f"planted{seed}.json"), content)
    return path, {f"{image}.png" for image in chosen}


def technique_rows(bccd: Path) -> dict[str, Callable[[int], dict[str, float]]]:
    conditions = {
        "noisy": write_copy(bccd, "val", "noisy", noisy),
        "occluded": write_copy(bccd, "val", "occluded", occluded),
    }
    clean_labels = write_copy(bccd, "train", "train", None)

    def trained(label: str, settings: dict[str, Any], seed: int) -> tuple[str, dict[str, Any]]:
        name = f"bccd-{label}-{STEPS}-{seed}"
        return name, train(
            name,
            bccd,
            {"INPUT.MIN_SIZE_TRAIN": 240, "SOLVER.MAX_ITER": STEPS, "SEED": seed} | settings,
        )

    def row(label: str, settings: dict[str, Any], tests: list[str], seed: int) -> dict[str, float]:
        name, results = trained(label, settings, seed)
        figures = {"clean": results["bbox"]["AP"]}
        return figures | {
            t: evaluate(f"{name}-{t}", name, conditions[t])["bbox"]["AP"] for t in tests
        }

    def suppressed(distance: float, seed: int) -> dict[str, float]:
        name, settings = (
            trained("default", {}, seed)[0],
            {"TEST.CENTER_NMS.ENABLED": True, "TEST.CENTER_NMS.DISTANCE": distance},
        )
        results = evaluate(f"{name}-nms{distance}", name, bccd / "ImageSets/Main/val.txt", settings)
        return {"clean": results["bbox"]["AP"]}

    def watched(seed: int) -> dict[str, float]:
        labels, wrong = plant_errors(clean_labels, seed)
        name = trained(
            "planted",
            {"DATASETS.TRAIN": labels, "SOLVER.LOSS_WATCH.ENABLED": True, "SOLVER.MAX_ITER": 150},
            seed,
        )[0]
        ranking = [
            Path(entry["file_name"]).name
            for entry in read_json(FOLDER / name / "suspected_labels.json")
        ]
        return {
            "% in the top tenth": 100 * len(wrong & set(ranking[: len(ranking) // 10])) / len(wrong)
        }

    subset = {"SOLVER.SUBSET_WARMUP.LENGTH": 0.2, "SOLVER.SUBSET_WARMUP.FRACTION": 0.25}
    return {
        "none": partial(row, "default", {}, ["noisy", "occluded"]),
        "loss watch": watched,
        "noise": partial(row, "noise", {"INPUT.NOISE.PROB": 0.5}, ["noisy"]),
        "erasing": partial(row, "erasing", {"MODEL.FEATURE_ERASING.PROB": 0.5}, ["occluded"]),
        "rotation": partial(row, "rotation", {"INPUT.ROTATION.PROB": 0.3}, []),
        "Canny": partial(row, "canny", {"INPUT.CANNY.LENGTH": 0.3, "INPUT.CANNY.BATCHES": 10}, []),
        "subset": partial(row, "subset", subset, []),
        "centre NMS": partial(suppressed, 0.1),
        "plain NMS": partial(suppressed, 1.0),
    }
