"""AP of the photos that `select` chooses, beside that of half as many again drawn at random.

The withheld labels stand in for the person. DATA holds the datasets that docs/accuracy.md lists.
`refit` keeps one detector's boxes and fits only the region classifier on each round's labels.
`train` runs the real commands for every round, which takes hours on a CPU.
"""

import argparse
import subprocess
import sys
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor
from torchvision.ops import box_convert

from benchmarks.accuracy import Rows
from benchmarks.pretraining import FEW_LABELS, PRETRAINED, fine_tune, run_name
from benchmarks.runs import FOLDER, table
from detr_d2 import Predictor
from detr_d2.cli.select import TEACHER
from detr_d2.data.datasets.loading import Records, load_data
from detr_d2.data.datasets.records import Category, Record
from detr_d2.data.datasets.splits import normalized_boxes
from detr_d2.data.datasets.writing import write_dataset
from detr_d2.data.images import walk
from detr_d2.evaluation.metrics import average_precision, match_detections
from detr_d2.labelling.coverage import LOWEST_SCORE, Detected, choose, photo_weights
from detr_d2.labelling.detections import find_objects
from detr_d2.labelling.photo_features import open_teacher, teacher_tokens
from detr_d2.modeling.heads.region_classifier import RegionClassifier, embedding_scale
from detr_d2.modeling.teacher import embed_with_tokens

ROUNDS = {"groceries": (50, 100, 166), "coins": (14, 26, 40)}  # photos labelled after each
_MOST_PHOTOS = 1500
_POOL_SHARE = 0.8  # choosing is deterministic, so each seed has a pool of its own


class Dataset(NamedTuple):
    classes: list[Category]
    train: list[Record]
    val: list[Record]


class Photo(NamedTuple):
    features: Tensor  # [D]
    labels: Tensor  # [N]
    labelled: Tensor  # [N, 2D], region embeddings
    boxes: Tensor  # [M, 4], the fixed detector's, normalized corners
    objectness: Tensor  # [M]
    detected: Tensor  # [M, 2D]


@cache
def dataset(data: Path, name: str) -> Dataset:
    train, val = (str(data / name / split / "annotations.json") for split in ("train", "val"))
    loaded = load_data([train], [val], "boxes", score_seen=True)
    drawn = np.random.default_rng(0).permutation(len(loaded.train))[:_MOST_PHOTOS]
    return Dataset(loaded.classes, [loaded.train[i] for i in drawn], list(loaded.tests[val]))


def pool(data: Path, name: str, seed: int) -> list[int]:
    """In random order."""
    total = len(dataset(data, name).train)
    return np.random.default_rng(seed).permutation(total)[: round(_POOL_SHARE * total)].tolist()


@cache
def embedded(data: Path, name: str) -> list[Photo]:
    """The training photos, then those of validation."""
    _, train, val = dataset(data, name)
    fine_tune(data, name, PRETRAINED, 0)
    run = FOLDER / run_name(name, Path(FEW_LABELS[name]).stem, PRETRAINED, 0, 0)
    path = FOLDER / f"{name}-embedded.pt"
    with FileLock(FOLDER / ".embedding"):  # rows run side by side
        if not path.exists():
            torch.save(embed(train + val, run / "model_final.pth"), path)
    return [Photo(*fields) for fields in torch.load(path)]


def embed(records: list[Record], weights: Path) -> list[tuple[Tensor, ...]]:
    overrides = {"MODEL.DETR.PROJECTION_DIM": 0, "SELF_TRAINING.THRESHOLD": 0.02}
    detector = Predictor(weights, overrides=overrides | {"SOLVER.AMP.ENABLED": True})
    blank = Records([record | {"annotations": []} for record in records])
    objects = find_objects(detector.cfg, detector.model, blank, np.arange(len(records)))
    found = {o.image: (o.boxes / torch.tensor(o.size[::-1] * 2), o.objectness) for o in objects}
    tokens = teacher_tokens(open_teacher(TEACHER, "auto"), [r["file_name"] for r in records])
    photos = []
    for index, (record, (patches, cls_token)) in enumerate(zip(records, tokens, strict=True)):
        labels = torch.tensor([item["category_id"] for item in record["annotations"]]).long()
        boxes, objectness = found.get(index, (torch.zeros(0, 4), torch.zeros(0)))
        both = torch.cat([torch.from_numpy(normalized_boxes(record)).float(), boxes])
        centred = box_convert(both, "xyxy", "cxcywh")
        regions = embed_with_tokens(patches[None], cls_token[None], centred[None])[0]
        labelled, detected = regions.split([len(labels), len(boxes)])
        photos.append((cls_token.float(), labels, labelled, boxes, objectness, detected))
    return photos


def scores_of(known: Sequence[Photo], photos: Sequence[Photo], classes: int) -> list[Tensor]:
    """[M, K] for each of the photos, by a classifier fitted on the `known` ones."""
    embeddings = torch.cat([photo.labelled for photo in known])
    labels = torch.cat([photo.labels for photo in known])
    images = torch.cat([torch.full_like(photo.labels, i) for i, photo in enumerate(known)])
    classifier = RegionClassifier(embeddings.shape[1] // 2, classes)
    classifier.fit(embeddings, labels, images, embedding_scale(embeddings, labels, images))
    no_head = torch.zeros(classes)
    return [p.objectness[:, None] * classifier.classify(no_head, p.detected).exp() for p in photos]


def next_round(known: list[Photo], others: list[Photo], count: int, classes: int) -> list[int]:
    """Indices into `others`. With 0 classes, there is no model."""
    features, weights = torch.stack([photo.features for photo in others + known]), None
    if known and classes:
        best = [scores.max(1) for scores in scores_of(known, others, classes)]
        detections = [Detected(s[s >= LOWEST_SCORE], c[s >= LOWEST_SCORE]) for s, c in best]
        counts = torch.cat([photo.labels.unique() for photo in known]).bincount(minlength=classes)
        weights = photo_weights(detections, counts)
    choices = choose(features[: len(others)], features[len(others) :], count, weights)
    return [choice.candidate for choice in choices]


def refit(data: Path, name: str, way: str, counts: Sequence[int], seed: int) -> dict[str, float]:
    classes, train, val = dataset(data, name)
    photos = embedded(data, name)
    known, others, figures = [], [photos[index] for index in pool(data, name, seed)], {}
    for count in counts:
        taken = list(range(count - len(known)))
        if way != "random":
            taken = next_round(known, others, len(taken), len(classes) * (way == "select"))
        known += [others[index] for index in taken]
        others = [photo for index, photo in enumerate(others) if index not in taken]
        scores = scores_of(known, photos[len(train) :], len(classes))
        figures[f"AP at {count}"] = box_ap(val, photos[len(train) :], scores)
        figures[f"boxes in {count}"] = sum(len(photo.labels) for photo in known)
    return figures


def box_ap(records: list[Record], photos: list[Photo], scores: list[Tensor]) -> float:
    """Of each photo's 100 best pairs of a box and a class."""
    classes, truth, found = scores[0].shape[1], [], []

    def entry(number: int, image: int, label: int, corners: Sequence[float]) -> dict[str, object]:
        x0, y0, x1, y1 = corners
        box = {"bbox": [x0, y0, x1 - x0, y1 - y0], "area": (x1 - x0) * (y1 - y0), "iscrowd": 0}
        return {"id": number + 1, "image_id": image, "category_id": label, **box}

    for image, (record, photo) in enumerate(zip(records, photos, strict=True)):
        for item in record["annotations"]:
            truth.append(entry(len(truth), image, item["category_id"], item["bbox"]))
        boxes = (photo.boxes * torch.tensor([record["width"], record["height"]] * 2)).tolist()
        best = scores[image].flatten().topk(min(100, scores[image].numel()))
        for score, pair in zip(best.values.tolist(), best.indices.tolist(), strict=True):
            box, label = divmod(pair, classes)
            found.append(entry(len(found), image, label, boxes[box]) | {"score": score})
    images = [{"id": i, "width": r["width"], "height": r["height"]} for i, r in enumerate(records)]
    categories = [{"id": label, "name": str(label)} for label in range(classes)]
    content = {"images": images, "categories": categories, "annotations": truth}
    return average_precision(match_detections(content, found, "bbox"), [])["AP"]


def real(data: Path, name: str, way: str, counts: Sequence[int], seed: int) -> dict[str, float]:
    """Trains as the two commands do, on all the labels so far."""
    classes, train, _ = dataset(data, name)
    by_name = {Path(train[i]["file_name"]).name: train[i] for i in pool(data, name, seed)}
    known, earlier, figures = [], [], {}
    for count in counts:
        stem = f"{way.replace(' ', '_')}_{count}"
        folder = FOLDER / f"{name}-rounds-{seed}" / stem
        if way == "random":
            known = list(by_name.values())[:count]
        else:
            if not (folder / "chosen/selection.html").exists():
                files = [record["file_name"] for record in by_name.values()]
                words = ["--count", count - len(known), "--output", folder / "chosen", *earlier]
                command = [sys.executable, "-m", "detr_d2", "select", *words, "--input", *files]
                subprocess.run(list(map(str, command)), stdout=subprocess.DEVNULL, check=True)
            known += [by_name[Path(file).name] for file in walk(folder / "chosen")]
        # A run is named after its label file.
        if not (labels := folder / f"labelled/{stem}.json").exists():
            write_dataset(labels.parent, "coco", classes, {"": known})
            labels.with_name("annotations.json").rename(labels)
        figures[f"AP at {count}"] = fine_tune(data, name, PRETRAINED, seed, labels)["AP"]
        figures[f"boxes in {count}"] = sum(len(record["annotations"]) for record in known)
        model = FOLDER / run_name(name, stem, PRETRAINED, 0, seed) / "model_final.pth"
        earlier = ["--data", labels, *["--weights", model] * (way == "select")]
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("protocol", choices=("refit", "train"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--only", default="", help="a pattern that row names must match")
    options = parser.parse_args()
    row = partial(refit if options.protocol == "refit" else real, options.data.resolve())
    rows: Rows = {}
    for name, counts in ROUNDS.items():
        for way in ("select", "teacher alone", "random"):
            rows[f"{name}: {way}"] = partial(row, name, way, counts)
        more = [count * 3 // 2 for count in counts]
        rows[f"{name}: half as many again"] = partial(row, name, "random", more)
    table(rows, options.seeds, options.only)


if __name__ == "__main__":
    main()
