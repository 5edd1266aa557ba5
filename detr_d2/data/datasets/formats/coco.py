"""COCO JSON, for instances or panoptic, as labelling tools really export it."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from detectron2.structures import BoxMode

from detr_d2.data.datasets import shapes
from detr_d2.data.datasets.classes import checked_name
from detr_d2.data.datasets.locating import child, fold
from detr_d2.data.datasets.parsing import parse_json, to_number, to_size
from detr_d2.data.datasets.records import (
    MALFORMED,
    Annotation,
    Category,
    Findings,
    Record,
    Split,
    clean_name,
    new_record,
)
from detr_d2.data.datasets.sources import Format, Source, Tree, one_source_a_file
from detr_d2.errors import UserError
from detr_d2.files import write_json

_PLACEHOLDERS = ("background", "ignore")
_OTHER_TASKS = ("captions_", "person_keypoints_", "image_info_", "stuff_")


def _recognise(path: Path, content: bytes) -> bool:
    if b'"categories"' in content and (b'"images"' in content or b'"image_id"' in content):
        return True
    # A file that was cut short must be reported, not passed over.
    telling = "annotation" in fold(path.name) or fold(path.name).startswith("instances_")
    begun = content.lstrip().startswith(b"{") and re.search(b'"(images|annotations)"', content)
    return (telling and not content.rstrip().endswith((b"}", b"]"))) or bool(
        begun and b'"image_id"' in content
    )


def _group(format: Format, files: list[Path], tree: Tree) -> list[Source]:
    others = [file for file in files if file.name.startswith(_OTHER_TASKS)]
    if len(others) < len(files):
        tree.leave_out(others, "it is for another task")
    return one_source_a_file(format, [file for file in files if file in tree.unclaimed], tree)


def _read(source: Source, findings: Findings) -> Split:
    path = source.path
    content = parse_json(path)
    if isinstance(content, dict) and content.get("annotations") is None:
        content["annotations"] = []
    for key in ("images", "categories", "annotations"):
        if not isinstance(content, dict) or not isinstance(content.get(key), list):
            raise UserError(f"{path} has no list of {key}, so it is not COCO JSON. Export as COCO.")
    categories = _read_categories(path, content, findings)
    index_of = {_key(category.id): index for index, category in enumerate(categories)}
    records = _read_images(path, content["images"], findings)
    if isinstance(info := content.get("info"), dict) and info.get("contributor") == "Label Studio":
        for labelled in filter(None, records.values()):
            labelled["drawn_upright"] = True

    for number, entry in enumerate(content["annotations"], 1):
        try:
            if (image := _key(entry["image_id"])) not in records:
                raise ValueError(f"its image_id {entry['image_id']!r} is not among the images")
            if (record := records[image]) is None:
                continue
            if "segments_info" in entry:
                folder = child(path.parent, path.stem)
                record["pan_seg_file_name"] = str(child(folder, entry["file_name"]).absolute())
                record["annotations"] += [
                    _read_object(segment, index_of) | {"segment_id": int(segment["id"])}
                    for segment in entry["segments_info"]
                ]
            else:
                record["annotations"].append(_read_object(entry, index_of))
        except MALFORMED as error:
            findings.add(f"{path}, annotation {_describe(entry, number)}", error)
    return Split(categories, [record for record in records.values() if record])


def _key(value: Any) -> int | str:
    """7, 7.0 and "7" are one id."""
    if type(value) is int:
        return value
    text = str(value).strip()
    return int(text.partition(".")[0]) if re.fullmatch(r"-?\d+(\.0*)?", text) else text


def _describe(entry: Any, number: int) -> str:
    return f"id {entry['id']!r}" if isinstance(entry, dict) and "id" in entry else f"no. {number}"


def _flag(value: Any) -> bool:
    return value not in (None, 0, "", "0", "0.0", "false", "False")


def _read_categories(path: Path, content: dict[str, Any], findings: Findings) -> list[Category]:
    entries = [entry for entry in content["annotations"] if isinstance(entry, dict)]
    used = {_key(entry.get("category_id")) for entry in entries}
    parents = {
        clean_name(c.get("supercategory")) for c in content["categories"] if isinstance(c, dict)
    }
    categories: dict[int | str, Category] = {}
    for number, entry in enumerate(content["categories"], 1):
        with findings.blaming(f"{path}, category {_describe(entry, number)}"):
            key, name = _key(entry["id"]), checked_name(entry["name"])
            # Roboflow adds a parent of all classes, and labelme a background.
            parent = entry.get("supercategory") == "none" and clean_name(name) in parents
            unused = key not in used and "None" not in used  # panoptic entries have no category
            if unused and (parent or name.strip("_ ").lower() in _PLACEHOLDERS):
                continue
            own_id = entry["id"] if isinstance(entry["id"], str) else key
            category = Category(own_id, name, _flag(entry.get("isthing", True)))
            if categories.setdefault(key, category) != category:
                raise ValueError(f"{categories[key].name!r} has the same id")
    return [categories[key] for key in sorted(categories, key=lambda k: (isinstance(k, str), k))]


def _read_images(path: Path, images: list[Any], findings: Findings) -> dict[Any, Record | None]:
    """An image that has a problem of its own maps to None."""
    records: dict[Any, Record | None] = {}
    for number, entry in enumerate(images, 1):
        source = f"{path}, image {_describe(entry, number)}"
        with findings.blaming(source):
            if (key := _key(entry["id"])) in records:
                raise ValueError("another image has the same id")
            records[key] = None
            name = entry.get("file_name") or entry.get("coco_url") or entry["file_name"]
            record = new_record(name, source, [], to_size(entry.get("width"), entry.get("height")))
            record["image_id"] = entry["id"] if isinstance(entry["id"], str) else key
            records[key] = record
    return records


def _read_object(entry: dict[str, Any], index_of: dict[int | str, int]) -> Annotation:
    if (index := index_of.get(_key(entry["category_id"]))) is None:
        raise ValueError(f"its category_id {entry['category_id']!r} is not among the categories")
    crowd = _flag(entry.get("iscrowd")) or _flag(entry.get("ignore"))
    if isinstance(entry.get("attributes"), dict) and isinstance(entry.get("segmentation"), dict):
        crowd = _flag(entry["attributes"].get("is_crowd"))  # CVAT calls every brush mask a crowd
    annotation = Annotation(bbox=[], category_id=index, iscrowd=int(crowd))
    if entry.get("bbox"):
        annotation["bbox"] = _read_box(entry)["bbox"]
    if entry.get("area"):
        annotation["area"] = to_number(entry["area"])
    if entry.get("segmentation") and entry["segmentation"] != [[]]:
        annotation["segmentation"] = entry["segmentation"]
    return annotation


def _read_box(entry: dict[str, Any]) -> Annotation:
    values, mode = entry["bbox"], _box_mode(entry.get("bbox_mode"))
    if mode == BoxMode.XYWHA_ABS:  # its angle runs anticlockwise
        *centre_and_size, angle = values
        return shapes.rotated_box(shapes.centred_box(0, centre_and_size), -to_number(angle))
    if not isinstance(values, list) or len(values) != 4:
        raise ValueError(f"its bbox {values!r} is not [x, y, width, height]")
    box = shapes.box(0, values) if mode == BoxMode.XYXY_ABS else shapes.sized_box(0, values)
    if isinstance(attributes := entry.get("attributes"), dict) and not entry.get("segmentation"):
        rotation = attributes.get("rotation")  # CVAT gives the box as it was before turning
        return shapes.rotated_box(box, rotation) if isinstance(rotation, int | float) else box
    return box


def _box_mode(value: Any) -> BoxMode:
    """Detectron2's users save it with their dataset dicts, as a number or by name."""
    if value is None:
        return BoxMode.XYWH_ABS
    for mode in (BoxMode.XYXY_ABS, BoxMode.XYWH_ABS, BoxMode.XYWHA_ABS):
        if _key(value) == mode.value or mode.name in str(value).upper():
            return mode
    raise ValueError(f"its bbox_mode {value!r} is not in pixels")


def _write(folder: Path, classes: list[Category], splits: Mapping[str, list[Record]]) -> None:
    numbered = all(isinstance(category.id, int) for category in classes)
    ids = [category.id if numbered else number for number, category in enumerate(classes, 1)]
    categories = [{"id": own, "name": c.name} for own, c in zip(ids, classes, strict=True)]
    for split, records in splits.items():
        images: list[dict[str, Any]] = []
        annotations: list[dict[str, Any]] = []
        for image_id, record in enumerate(records, 1):
            name = Path(record["file_name"]).name
            size = {"width": record["width"], "height": record["height"]}
            images.append({"id": image_id, "file_name": name, **size})
            for item in record["annotations"]:
                keys = {"id": len(annotations) + 1, "image_id": image_id}
                annotations.append(keys | _as_entry(item, ids[item["category_id"]]))
        content = {"info": {}, "images": images, "annotations": annotations}
        write_json(folder / split / "annotations.json", content | {"categories": categories})


def _as_entry(item: Annotation, category_id: int | str) -> dict[str, Any]:
    x0, y0, x1, y1 = item["bbox"]
    shape: Any = item.get("segmentation", [])
    entry = {
        "category_id": category_id,
        "bbox": [round(value, 3) for value in (x0, y0, x1 - x0, y1 - y0)],
        "area": item.get("area", (x1 - x0) * (y1 - y0)),
        "iscrowd": item["iscrowd"],
        "segmentation": shape if isinstance(shape, dict) else [p.ravel().tolist() for p in shape],
    }
    return entry | {"score": item["score"]} if "score" in item else entry


FORMAT = Format("coco", "COCO JSON", (".json",), _recognise, _group, _read, _write, "{split}")
