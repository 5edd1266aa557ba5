"""`detr-d2 select`: from photos, and the labels so far, to the folder of the next round."""

import logging
from collections import Counter
from collections.abc import Sequence
from itertools import chain, compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from detr_d2.data.datasets.classes import match_classes
from detr_d2.data.datasets.discovery import discover
from detr_d2.data.datasets.reading import read_entries
from detr_d2.data.datasets.records import Category, Record
from detr_d2.data.datasets.splits import fingerprints_of
from detr_d2.data.datasets.survey import survey
from detr_d2.data.datasets.writing import copy_images, filling, write_files
from detr_d2.data.fingerprints import are_copies, twins
from detr_d2.data.images import walk
from detr_d2.data.unlabeled import read_photos
from detr_d2.errors import UserError
from detr_d2.inference.coco_results import class_indices
from detr_d2.inference.inputs import read_input_photos
from detr_d2.inference.predictor import Predictor
from detr_d2.labelling import prelabels
from detr_d2.labelling.coverage import LOWEST_SCORE, Choice, Detected, choose, photo_weights
from detr_d2.labelling.photo_features import photo_features
from detr_d2.labelling.selection_sheet import SHEET, write_sheet
from detr_d2.modeling.teacher import Teacher

logger = logging.getLogger(__name__)

# Comparing photos takes their square, so of more than these a sample is compared.
MOST_CANDIDATES, _MOST_LABELLED = 10_000, 4_000
_SURE = 0.8


class Labelled(NamedTuple):
    classes: list[Category]
    train: list[Record]  # with the photos of rounds that are still being labelled
    others: list[Record]


class Pick(NamedTuple):
    photo: Record  # with its pre-labels, if there is a model
    reason: str


def read_labelled(folders: Sequence[Path]) -> Labelled:
    train: list[str] = []
    others: list[str] = []
    handed_out: list[Record] = []
    for folder in folders:
        if (folder / SHEET).is_file():  # what the person has passed over is not offered again
            handed_out += read_photos(list(walk(folder.absolute())))[0]
            if not survey(folder)[0]:
                continue
        splits = discover(folder, "boxes").splits
        train += splits.pop("train", [])
        others += chain(*splits.values())
    reading = read_entries([*train, *others], [], "boxes")
    records = [[r for entry in side for r in reading.records[entry]] for side in (train, others)]
    return Labelled(reading.classes, _distinct(records[0] + handed_out), records[1])


def find_candidates(patterns: Sequence[str], labelled: Labelled, seed: int) -> list[Record]:
    photos = read_input_photos(patterns, skip_oversized=True)
    distinct = _distinct(photos)
    is_held = are_copies(
        fingerprints_of(distinct), fingerprints_of(labelled.train + labelled.others)
    )
    if is_held.all():
        raise UserError("--data already holds every photo of --input. Give more photos.")
    free = list(compress(distinct, ~is_held))
    if len(free) > MOST_CANDIDATES:
        logger.info("Looking at %d of %d photos, drawn by --seed.", MOST_CANDIDATES, len(free))
    drawn = _sample(free, MOST_CANDIDATES, seed)
    smaller = {min(pair, key=lambda i: drawn[i]["width"]) for pair in twins(fingerprints_of(drawn))}
    logger.info(
        "%d photos to choose from; %d are in --data already, and %d are copies of others.",
        *(len(drawn) - len(smaller), is_held.sum(), len(photos) - len(distinct) + len(smaller)),
    )
    return [photo for index, photo in enumerate(drawn) if index not in smaller]


def pick_photos(
    candidates: list[Record],
    labelled: Labelled,
    count: int,
    teacher: Teacher,
    predictor: Predictor | None,
) -> list[Pick]:
    features, known = (
        photo_features(teacher, [photo["file_name"] for photo in photos])
        for photos in (candidates, _sample(labelled.train, _MOST_LABELLED, 0))
    )
    if predictor is None:
        return [Pick(candidates[c.candidate], _likeness(c)) for c in choose(features, known, count)]

    detections = find_detections(predictor, candidates)
    counts = _class_counts(predictor.classes, labelled, detections)
    choices = choose(features, known, count, photo_weights(detections, counts))
    photos = [candidates[choice.candidate] for choice in choices]
    picks = []
    for choice, photo, entries in zip(
        choices, photos, prelabels.detect(predictor, photos), strict=True
    ):
        prelabelled = prelabels.prelabelled(photo, entries, predictor.classes)
        lessons = _lessons(prelabelled, detections[choice.candidate], counts, predictor.classes)
        picks.append(Pick(prelabelled, "; ".join([_likeness(choice), *lessons])))
    return picks


def find_detections(predictor: Predictor, photos: Sequence[Record]) -> list[Detected]:
    return [
        Detected(
            torch.tensor([entry["score"] for entry in entries]),
            torch.tensor(class_indices(entries, predictor.classes), dtype=torch.long),
        )
        for entries in prelabels.detect(predictor, photos, min(LOWEST_SCORE, predictor.threshold))
    ]


def write_round(
    output: Path, picks: list[Pick], predictor: Predictor | None, weights: str, format_name: str
) -> None:
    """Without a model there are no label files, as empty ones would train as empty scenes."""
    photos = [pick.photo for pick in picks]
    classes = prelabels.things(predictor.classes) if predictor else []
    with filling(output) as folder:
        if predictor:
            write_files(folder, format_name, classes, {"": photos}, prelabels.origin(weights))
        else:
            copy_images(photos, folder)
        write_sheet(folder, photos, [pick.reason for pick in picks], classes)


def _distinct(photos: list[Record]) -> list[Record]:
    _, firsts = np.unique(fingerprints_of(photos)["digest"], return_index=True)
    return [photos[index] for index in sorted(firsts)]


def _sample(photos: list[Record], most: int, seed: int) -> list[Record]:
    drawn = np.random.default_rng(seed).permutation(len(photos))[:most]
    return [photos[index] for index in sorted(drawn)]


def _class_counts(
    classes: list[Category], labelled: Labelled, detections: list[Detected]
) -> Tensor:
    """For each of the model's classes, the labelled photos that show it, or else the candidates."""
    index_of = match_classes(labelled.classes, classes)
    shown = [{index_of[a["category_id"]] for a in r["annotations"]} for r in labelled.train]
    counts = Counter(chain(*shown))
    counts = counts or Counter(chain(*(set(found.classes.tolist()) for found in detections)))
    return torch.tensor([counts[index] for index in range(len(classes))])


def _likeness(choice: Choice) -> str:
    if choice.is_near_copy:
        return "much like another photo, but no different one is left"
    if choice.stands_for == 1:
        return "unlike the other photos"
    return f"typical of {choice.stands_for} photos"


def _lessons(photo: Record, found: Detected, counts: Tensor, classes: list[Category]) -> list[str]:
    """`found` reaches below the threshold, so only the pre-labels of `photo` are counted."""
    scores = [item["score"] for item in photo["annotations"]]
    lessons = []
    if not scores:
        lessons.append("the model finds nothing in it above its threshold")
    elif unsure_count := sum(score < _SURE for score in scores):
        lessons.append(f"the model is unsure of {unsure_count} of {len(scores)} pre-labels")
    is_rare = counts < counts[counts > 0].float().mean() / 2
    if rare := [classes[index].name for index in found.classes.unique() if is_rare[index]]:
        lessons.append(f"it may show the rare {', '.join(rare[:3])}")
    return lessons
