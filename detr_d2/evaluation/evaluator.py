"""A Detectron2 evaluator for boxes, masks and panoptic, on any number of ranks."""

import io
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from detectron2.evaluation import DatasetEvaluator
from detectron2.structures import Instances
from detectron2.utils import comm
from PIL import Image
from pycocotools import mask as coco_mask
from torch import Tensor

from detr_d2.data import masks
from detr_d2.data.datasets.records import unique_names
from detr_d2.data.datasets.register import CheckedSet
from detr_d2.errors import UserError
from detr_d2.evaluation.analysis import Entry, analyse, analyse_ranking, rank_entries
from detr_d2.evaluation.metrics import (
    Figures,
    average_precision,
    match_detections,
    panoptic_quality,
)
from detr_d2.files import write_json
from detr_d2.modeling.operating_point import OperatingPoint
from detr_d2.modeling.rle_masks import RleMasks


@dataclass
class _Outcome:
    index: int
    truth: list[Entry]
    found: list[Entry]
    segments: list[Entry] = field(default_factory=list)
    png: bytes = b""


def coco_entries(instances: Instances) -> list[Entry]:
    instances = instances.to("cpu")
    entries = [
        {"category_id": label, "score": score, "bbox": _corner_and_size(box)}
        for label, score, box in zip(
            instances.pred_classes.tolist(),
            instances.scores.tolist(),
            instances.pred_boxes.tensor.tolist(),
            strict=True,
        )
    ]
    if instances.has("pred_masks"):
        found = instances.pred_masks
        rles = (found if isinstance(found, RleMasks) else RleMasks.from_dense(found)).rles
        for entry, rle in zip(entries, rles, strict=True):
            entry["segmentation"] = rle
    return entries


def segment_entries(ids: Tensor, segments: list[Entry]) -> list[Entry]:
    """Detectron2's `panoptic_seg`, with a mask and a box for each segment."""
    on_host = ids.cpu().numpy()
    rles = [masks.encode(on_host == segment["id"]) for segment in segments]
    return [
        segment | {"segmentation": rle, "bbox": coco_mask.toBbox(rle).tolist()}
        for segment, rle in zip(segments, rles, strict=True)
    ]


def _panoptic_png(ids: Tensor) -> bytes:
    buffer = io.BytesIO()
    height, width = ids.shape
    colors = ids.cpu().numpy().astype("<i4", copy=False).tobytes()
    Image.frombytes("RGB", (width, height), colors, "raw", "RGBX").save(
        buffer, "PNG", compress_level=1
    )
    return buffer.getvalue()


class DetectionEvaluator(DatasetEvaluator):
    """AP, PQ and the error analysis of a set. Its files go into `folder`.

    The ranking and the analysis follow `operating_point`. If that is None, it chooses one.
    """

    def __init__(self, dataset: CheckedSet, folder: Path) -> None:
        self.dataset, self.records, self.folder = dataset, dataset.records, folder
        self._index_of = {record["image_id"]: index for index, record in enumerate(self.records)}
        self.operating_point: OperatingPoint | None = None
        self.reset()

    def reset(self) -> None:
        self._outcomes: list[_Outcome] = []
        self._on_negatives: list[Instances] = []
        self._has_masks = False

    def process(self, inputs: list[dict[str, Any]], outputs: list[dict[str, Any]]) -> None:
        for sample, output in zip(inputs, outputs, strict=True):
            index = sample["index"] if "index" in sample else self._index_of[sample["image_id"]]
            record = self.records[index]
            truth: list[Entry] = [
                {key: item[key] for key in ("category_id", "iscrowd", "area")}
                | {"bbox": _corner_and_size(item["bbox"])}
                for item in record["annotations"]
            ]
            if output["instances"].has("pred_masks"):
                self._has_masks = True
                for entry, rle in zip(truth, masks.record_rles(record), strict=True):
                    entry["segmentation"] = rle
            outcome = _Outcome(index, truth, coco_entries(output["instances"]))
            if "panoptic_seg" in output:
                ids, segments = output["panoptic_seg"]
                outcome.png, outcome.segments = _panoptic_png(ids), segment_entries(ids, segments)
            self._outcomes.append(outcome)

    def process_negatives(self, outputs: list[dict[str, Any]]) -> None:
        """The outputs for photos of `dataset.negatives`. They have no part in AP."""
        for output in outputs:
            found = output["instances"]
            fields = {name: found.get(name) for name in ("pred_boxes", "scores", "pred_classes")}
            self._on_negatives.append(Instances(found.image_size, **fields).to("cpu"))

    def evaluate(self) -> dict[str, Figures]:
        gathered = comm.gather((self._outcomes, self._has_masks))
        negatives = list(chain(*comm.gather(self._on_negatives)))
        if not comm.is_main_process():
            return {}
        outcomes = sorted(chain(*(part for part, _ in gathered)), key=lambda outcome: outcome.index)
        if not outcomes:
            raise UserError("None of the images to evaluate on can be read.")
        records = list(self.records)
        names = unique_names(self.dataset.classes)
        things = [self.dataset.classes[index].is_thing for index in range(len(names))]
        everything: dict[str, Any] = {
            "images": [
                {"id": i, "file_name": r["file_name"], "width": r["width"], "height": r["height"]}
                for i, r in enumerate(records)
            ],
            "categories": [
                {"id": i, "name": name, "isthing": int(things[i])} for i, name in enumerate(names)
            ],
            "annotations": _numbered(outcomes, "truth"),
        }
        instances = [entry for entry in everything["annotations"] if things[entry["category_id"]]]
        truth = everything | {"annotations": instances}

        is_panoptic = bool(outcomes[0].png)  # its segments go by a threshold on raw scores
        point, analysis = analyse(
            truth, _number_boxes(outcomes), negatives, self.operating_point, not is_panoptic
        )
        for outcome in outcomes:
            outcome.found = rank_entries(outcome.found, point)
        matching = match_detections(truth, _number_boxes(outcomes), "bbox")
        results: dict[str, Figures] = {"bbox": average_precision(matching, names)}
        analysis |= analyse_ranking(matching, any(analysis["objects"]))
        if negatives:
            results["negatives"] = {
                "images": len(negatives),
                "false_alarms": analysis["on_negatives"],
            }
        if any(has_masks for _, has_masks in gathered):
            found = _with_areas(_numbered(outcomes, "found"))
            results["segm"] = average_precision(match_detections(truth, found, "segm"), names)
        if is_panoptic:
            exact = everything | {"annotations": _with_areas(everything["annotations"])}
            results["panoptic_seg"] = panoptic_quality(exact, _numbered(outcomes, "segments"))
            self._write_panoptic(outcomes, records)

        write_json(self.folder / "analysis.json", analysis)
        write_json(
            self.folder / "coco_instances_results.json",
            [
                self._in_own_ids(e) | {"image_id": records[o.index]["image_id"]}
                for o in outcomes
                for e in o.found
            ],
        )
        left_out = {reason: len(lines) for reason, lines in self.dataset.left_out.items()}
        left_out["unreadable"] = left_out.get("unreadable", 0) + len(records) - len(outcomes)
        if any(left_out.values()):
            results["left_out"] = {"seen": 0, **left_out}
        return results

    def _in_own_ids(self, entry: Entry) -> Entry:
        return entry | {"category_id": self.dataset.own_ids[entry["category_id"]]}

    def _write_panoptic(self, outcomes: list[_Outcome], records: list[Any]) -> None:
        folder = self.folder / "panoptic_predictions"
        folder.mkdir(parents=True, exist_ok=True)
        records = [records[outcome.index] for outcome in outcomes]
        stems = [Path(record["file_name"]).stem for record in records]
        if len(set(stems)) < len(stems):
            stems = [f"{index}_{stem}" for index, stem in enumerate(stems)]
        annotations = []
        for outcome, record, stem in zip(outcomes, records, stems, strict=True):
            (folder / f"{stem}.png").write_bytes(outcome.png)
            segments = [
                self._in_own_ids(
                    {key: segment[key] for key in ("id", "category_id", "area", "bbox")}
                )
                for segment in outcome.segments
            ]
            annotations.append(
                {
                    "image_id": record["image_id"],
                    "file_name": f"{stem}.png",
                    "segments_info": segments,
                }
            )
        write_json(folder.with_suffix(".json"), {"annotations": annotations})


def _corner_and_size(box: list[float]) -> list[float]:
    return [box[0], box[1], box[2] - box[0], box[3] - box[1]]


def _numbered(outcomes: list[_Outcome], attribute: str) -> list[Entry]:
    """Ids start at 1, as COCO's matching takes 0 for "unmatched"."""
    pairs = (
        (outcome.index, entry) for outcome in outcomes for entry in getattr(outcome, attribute)
    )
    return [entry | {"id": n, "image_id": image} for n, (image, entry) in enumerate(pairs, 1)]


def _number_boxes(outcomes: list[_Outcome]) -> list[Entry]:
    found = _numbered(outcomes, "found")
    return [entry | {"area": entry["bbox"][2] * entry["bbox"][3]} for entry in found]


def _with_areas(entries: list[Entry]) -> list[Entry]:
    return [entry | {"area": float(coco_mask.area(entry["segmentation"]))} for entry in entries]
