"""What lies behind the AP: where it is lost, and what a user of the detector would get."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import hotcoco
import numpy as np
import torch
from detectron2.structures import Instances
from torch import Tensor
from torchvision.ops import box_convert

from detr_d2.data.datasets.splits import are_enough
from detr_d2.evaluation.metrics import match_detections, precision_table
from detr_d2.evaluation.threshold import Judged, choose_threshold
from detr_d2.modeling.calibration import Calibration
from detr_d2.modeling.duplicates import DuplicateLimits
from detr_d2.modeling.operating_point import OperatingPoint

Entry = dict[str, Any]  # a COCO annotation whose category_id is an index into the classes

WORST_IMAGES = 12
_THRESHOLDS = [step / 20 for step in range(1, 20)]
_TIDE_ERRORS = {
    "Miss": "missed objects",
    "Cls": "wrong classes",
    "Loc": "loose boxes",
    "Both": "loose boxes of a wrong class",
    "Bkg": "false alarms",
    "Dupe": "duplicates",
}


def analyse(
    truth: dict[str, Any],
    found: list[Entry],
    negatives: Sequence[Instances] = (),
    point: OperatingPoint | None = None,
    calibrates: bool = True,
) -> tuple[OperatingPoint, dict[str, Any]]:
    """The operating point, and what a user gets at it.

    All is at an IoU of 0.5, in plain values, and with scores as `Predictor` would give them.

    Args:
        truth: a COCO dataset.
        found: the network's detections in it, duplicates included.
        negatives: what was found in each photo of --negatives.
        point: the model's own. Without it, one is chosen on these images.
        calibrates: whether that one may change the scores.
    """
    objects = [item for item in truth["annotations"] if not item["iscrowd"]]
    has_enough = are_enough(len(truth["images"]), len(objects))
    limits = point.duplicate_limits if point else DuplicateLimits()
    if has_enough and not point:
        limits = DuplicateLimits.fit(map(_boxes_and_labels, _by_image(objects).values()))
    single = [one for group in _by_image(found).values() for one in _one_per_object(group, limits)]
    matching = match_detections(truth, single, "bbox", iou=0.5)
    diagnostics = matching.image_diagnostics(iou_thr=0.5)
    status, partner = diagnostics["dt_status"], diagnostics["dt_match"]
    single = [item for item in single if item["id"] in status]  # the rest fell on crowds
    on_negatives = [
        one.scores[_keep(limits, one.pred_boxes.tensor, one.scores, one.pred_classes)].numpy()
        for one in negatives
    ]
    judged = Judged(
        np.array([item["score"] for item in single]),
        np.array([status[item["id"]] == "tp" for item in single], bool),
        len(objects),
        np.concatenate([[], *on_negatives]),
        min(1, len(truth["images"]) / max(1, len(negatives))),
    )
    if not point:
        score_threshold, calibration = choose_threshold(judged, has_enough)
        point = OperatingPoint(
            score_threshold, calibration if calibrates else Calibration(), limits
        )

    lowest = point.calibration.raw(point.threshold)
    shown = [item for item in single if item["score"] >= lowest]
    marks = _marks(shown, objects, partner, point.calibration)
    errors = {image: sum(mark["kind"] != "found" for mark in marks[image]) for image in marks}
    worst = sorted(filter(errors.get, errors), key=lambda image: (-errors[image], image))
    empty = set(range(len(truth["images"]))) - {item["image_id"] for item in truth["annotations"]}
    alarms = [errors.get(image, 0) for image in empty]
    alarms += [int((scores >= lowest).sum()) for scores in on_negatives]
    confusion = np.asarray(matching.confusion_matrix(min_score=lowest)["matrix"])
    labels = np.array([item["category_id"] for item in objects], int)
    return point, _figures_at(point.threshold, judged, point.calibration) | {
        "operating_point": point.as_dict(),
        "has_enough": has_enough,
        "classes": [category["name"] for category in truth["categories"]],
        "images": len(truth["images"]),
        "objects": np.bincount(labels, minlength=len(truth["categories"])).tolist(),
        "by_threshold": [_figures_at(one, judged, point.calibration) for one in _THRESHOLDS],
        "negatives": len(negatives),
        "empty_scenes": {
            "images": len(alarms),
            "with_false_alarms": sum(map(bool, alarms)),
            "false_alarms": sum(alarms),
        },
        # (true, predicted, count); the index after the last class is the background
        "confusion": [
            [*map(int, pair), int(confusion[tuple(pair)])] for pair in np.argwhere(confusion)
        ],
        "worst": [
            truth["images"][image] | {"marks": marks[image]} for image in worst[:WORST_IMAGES]
        ],
    }


def analyse_ranking(ranking: hotcoco.COCOeval, has_objects: bool) -> dict[str, Any]:
    """Where AP50 is lost, and the precision [classes, recalls]."""
    return {
        "lost": _lost_ap(ranking) if has_objects else {},
        "precision": precision_table(ranking)[0, :, :, 0].T.round(4).tolist(),
    }


def rank_entries(entries: list[Entry], point: OperatingPoint) -> list[Entry]:
    """One image's detections as `Predictor` and the ONNX file rank them."""
    scores, order = point.rank(*_unpack_detections(entries))
    pairs = zip(order.tolist(), scores.tolist(), strict=True)
    return [entries[index] | {"score": score} for index, score in pairs]


def _figures_at(threshold: float, judged: Judged, calibration: Calibration) -> dict[str, float]:
    lowest = calibration.raw(threshold)
    correct = judged.correct[judged.scores >= lowest]
    right, shown = int(correct.sum()), len(correct)
    return {
        "threshold": threshold,
        "right": right,
        "wrong": shown - right,
        "missed": judged.objects - right,
        "f1": 2 * right / max(1, shown + judged.objects),
        "on_negatives": int((judged.on_negatives >= lowest).sum()),
    }


def _lost_ap(ranking: hotcoco.COCOeval) -> dict[str, float]:
    """The AP50 that mending each kind of error alone would give back (TIDE, Bolya et al., 2020)."""
    gains = ranking.tide_errors()["delta_ap"]
    return {name: max(0.0, 100 * gains[kind]) for kind, name in _TIDE_ERRORS.items()}


def _marks(
    shown: list[Entry], objects: list[Entry], partner: dict[int, int], calibration: Calibration
) -> dict[int, list[Entry]]:
    """By image, what to draw: the detections that are shown, and the objects that none found."""
    hit = {partner[item["id"]] for item in shown if item["id"] in partner}
    scores = calibration(torch.tensor([item["score"] for item in shown])).tolist()
    judged = [
        (item, {"kind": "found" if item["id"] in partner else "false alarm", "score": score})
        for item, score in zip(shown, scores, strict=True)
    ]
    judged += [(item, {"kind": "missed"}) for item in objects if item["id"] not in hit]
    marks = defaultdict(list)
    for item, mark in judged:
        mark |= {"class": item["category_id"], "box": item["bbox"]}
        if "segmentation" in item:
            mark["mask"] = item["segmentation"]
        marks[item["image_id"]].append(mark)
    return marks


def _by_image(entries: list[Entry]) -> dict[int, list[Entry]]:
    groups = defaultdict(list)
    for entry in entries:
        groups[entry["image_id"]].append(entry)
    return groups


def _boxes_and_labels(entries: list[Entry]) -> tuple[Tensor, Tensor]:
    boxes = torch.tensor([entry["bbox"] for entry in entries], dtype=torch.float32).reshape(-1, 4)
    return box_convert(boxes, "xywh", "xyxy"), torch.tensor([e["category_id"] for e in entries])


def _unpack_detections(entries: list[Entry]) -> tuple[Tensor, Tensor, Tensor]:
    boxes, labels = _boxes_and_labels(entries)
    return boxes, torch.tensor([entry["score"] for entry in entries]), labels


def _keep(limits: DuplicateLimits | None, boxes: Tensor, scores: Tensor, labels: Tensor) -> Tensor:
    return limits.keep(boxes, scores, labels) if limits else torch.arange(len(scores))


def _one_per_object(entries: list[Entry], limits: DuplicateLimits | None) -> list[Entry]:
    return [entries[index] for index in _keep(limits, *_unpack_detections(entries)).tolist()]
