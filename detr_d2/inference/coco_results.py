"""A model's output as the entries of predictions.json."""

from collections.abc import Sequence
from typing import Any

from detr_d2.data.datasets.records import Category
from detr_d2.evaluation.evaluator import coco_entries, segment_entries

Entry = dict[str, Any]

_OF_A_SEGMENT = ("category_id", "score", "isthing", "bbox", "segmentation")


def output_entries(output: dict[str, Any], classes: Sequence[Category]) -> list[Entry]:
    """COCO results, with the dataset's own ids and names."""
    if "panoptic_seg" in output:  # the segments replace the instances, which may overlap
        segments = segment_entries(*output["panoptic_seg"])
        entries = [{key: s[key] for key in _OF_A_SEGMENT if key in s} for s in segments]
    else:
        entries = coco_entries(output["instances"])
    for entry in entries:
        category = classes[entry["category_id"]]
        entry |= {"category_id": category.id, "category_name": category.name}
    return entries


def class_indices(entries: Sequence[Entry], classes: Sequence[Category]) -> list[int]:
    indices = {(category.id, category.name): index for index, category in enumerate(classes)}
    return [indices[entry["category_id"], entry["category_name"]] for entry in entries]
