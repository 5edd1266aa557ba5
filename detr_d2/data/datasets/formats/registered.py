"""Datasets in Detectron2's `DatasetCatalog`."""

from pathlib import Path
from typing import Any

import numpy as np
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode

from detr_d2.data.datasets.parsing import parse_json
from detr_d2.data.datasets.records import Annotation, Category, Findings, Record, Split, Task
from detr_d2.errors import UserError

_STANDARD_FIELDS = set(
    """file_name image_id width height annotations segments_info pan_seg_file_name id isthing bbox
    bbox_mode category_id iscrowd area segmentation""".split()
)


def read_registered(name: str, task: Task, findings: Findings) -> Split:
    try:
        entries = DatasetCatalog.get(name)
    except (OSError, AssertionError) as error:
        raise UserError(
            f"The registered dataset {name} cannot be loaded ({error}). "
            "To use data of your own, give --data DIR."
        ) from error
    keys = entries[0] if len(entries) else {}
    panoptic = "segments_info" in keys and (task == "panoptic" or "annotations" not in keys)
    categories = _read_categories(name, panoptic)
    records = []
    for number, entry in enumerate(entries):
        source = f"{name}, record {number}"
        with findings.blaming(source):
            objects = entry["segments_info"] if panoptic else entry.get("annotations", [])
            record = Record(
                file_name=str(entry["file_name"]),
                image_id=entry.get("image_id", number),
                width=entry.get("width", 0),
                height=entry.get("height", 0),
                annotations=[_read_object(item, len(categories), panoptic) for item in objects],
                source=source,
            )
            if panoptic:
                record["pan_seg_file_name"] = entry["pan_seg_file_name"]
            _keep_own_fields(record, entry)
            records.append(record)
    if not panoptic:
        _restore_areas(name, records)
    return Split(categories, records)


def _restore_areas(name: str, records: list[Record]) -> None:
    """Detectron2's COCO loader drops `area`, by which COCO tells small objects from large."""
    file = Path(MetadataCatalog.get(name).get("json_file") or "")
    objects = ((r["image_id"], item) for r in records for item in r["annotations"])
    lacking = [(image_id, item) for image_id, item in objects if "area" not in item]
    if not lacking or not file.is_file():
        return
    areas: dict[tuple[Any, ...], list[float]] = {}
    for entry in parse_json(file).get("annotations", []):
        if entry.get("area") and entry.get("bbox"):
            areas.setdefault((entry["image_id"], *entry["bbox"][:2]), []).append(entry["area"])
    for image_id, item in lacking:
        if same_corner := areas.get((image_id, *item["bbox"][:2])):
            item["area"] = same_corner.pop(0)


def _read_categories(name: str, panoptic: bool) -> list[Category]:
    metadata = MetadataCatalog.get(name)
    names = metadata.get("stuff_classes" if panoptic else "thing_classes")
    if not names:
        raise UserError(f"The dataset {name} has no class names in its MetadataCatalog entry.")
    things = metadata.get("thing_dataset_id_to_contiguous_id", {})
    stuff = metadata.get("stuff_dataset_id_to_contiguous_id", {}) if panoptic else {}
    ids = {index: own_id for own_id, index in (stuff | things).items()}
    return [
        Category(ids.get(index, index), label, not panoptic or index in things.values())
        for index, label in enumerate(names)
    ]


def _read_object(item: dict[str, Any], classes: int, panoptic: bool) -> Annotation:
    if not 0 <= item["category_id"] < classes:
        raise ValueError(f"category_id {item['category_id']} is not among the {classes} classes")
    mode = BoxMode.XYWH_ABS if panoptic else item["bbox_mode"]
    values = np.array([item["bbox"]], dtype=float)  # a list would be converted in float32
    box = BoxMode.convert(values, BoxMode(mode), BoxMode.XYXY_ABS)[0].tolist()
    annotation = Annotation(
        bbox=box, category_id=int(item["category_id"]), iscrowd=int(item.get("iscrowd", 0))
    )
    if item.get("area"):
        annotation["area"] = float(item["area"])
    if panoptic:
        annotation["segment_id"] = item["id"]
    elif item.get("segmentation"):
        annotation["segmentation"] = item["segmentation"]
    _keep_own_fields(annotation, item)
    return annotation


def _keep_own_fields(ours: Record | Annotation, theirs: dict[str, Any]) -> None:
    if own := {key: value for key, value in theirs.items() if key not in _STANDARD_FIELDS}:
        ours["own_fields"] = own
