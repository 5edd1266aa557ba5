"""Hugging Face's image folders: a `metadata.jsonl` with a line an image."""

import json
import re
from pathlib import Path
from typing import Any

from detr_d2.data.datasets import shapes
from detr_d2.data.datasets.classes import UNNAMED, ClassNames
from detr_d2.data.datasets.parsing import read_text, to_size
from detr_d2.data.datasets.records import Annotation, Findings, Split, new_record
from detr_d2.data.datasets.sources import Format, Source, one_source_a_file

_BOX_KEYS = ("bbox", "bboxes")
_CLASS_KEYS = (
    *("category_name", "class_name", "category", "categories", "label", "labels", "class"),
    *("classes", "name", "names", "category_id", "class_id", "label_id"),
)


def _recognise(path: Path, content: bytes) -> bool:
    return b'"file_name"' in content and b'"bbox' in content


def _read(source: Source, findings: Findings) -> Split:
    classes, records = ClassNames(), []
    for number, line in enumerate(re.split("\r\n?|\n", read_text(source.path)), 1):
        place = f"{source.path}, line {number}"
        with findings.blaming(place):
            if line.strip():
                row = json.loads(line)
                size = to_size(row.get("width"), row.get("height"))
                objects = _read_objects(row.get("objects", row) or [], classes)
                records.append(new_record(row["file_name"], place, objects, size))
    return classes.split(records, numbers_are_ids=True)


def _read_objects(objects: Any, classes: ClassNames) -> list[Annotation]:
    """They are a list of dicts, or a dict of lists. Boxes are COCO's."""
    if isinstance(objects, dict):
        boxes = _field(objects, _BOX_KEYS, None)
        if boxes is None:
            raise KeyError("bbox")
        names = _field(objects, _CLASS_KEYS, [UNNAMED] * len(boxes))
        if len(boxes) != len(names):
            raise ValueError(f"it has {len(boxes)} boxes and {len(names)} classes")
        more = [key for key in ("iscrowd", "segmentation") if objects.get(key)]
        objects = [
            {"bbox": box, "label": names[number]} | {key: objects[key][number] for key in more}
            for number, box in enumerate(boxes)
        ]
    return [_read_object(item, classes) for item in objects]


def _read_object(item: dict[str, Any], classes: ClassNames) -> Annotation:
    label = classes.index_of_field(_field(item, _CLASS_KEYS, UNNAMED))
    box = shapes.sized_box(label, item["bbox"]) | {"iscrowd": int(item.get("iscrowd") or 0)}
    return box | {"segmentation": item["segmentation"]} if item.get("segmentation") else box


def _field(values: dict[str, Any], keys: Any, default: Any) -> Any:
    return next((values[key] for key in keys if key in values), default)


FORMAT = Format(
    "huggingface",
    "Hugging Face's metadata.jsonl",
    (".jsonl",),
    _recognise,
    one_source_a_file,
    _read,
)
