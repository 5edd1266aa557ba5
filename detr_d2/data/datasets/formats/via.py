"""The VGG Image Annotator, versions 1 and 2: its exports and its project file."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any

from detr_d2.data.datasets import shapes
from detr_d2.data.datasets.classes import UNNAMED, ClassNames
from detr_d2.data.datasets.locating import fold
from detr_d2.data.datasets.parsing import parse_json_or_csv
from detr_d2.data.datasets.records import Annotation, Findings, Split, new_record
from detr_d2.data.datasets.sources import Format, Source, one_source_a_file
from detr_d2.errors import UserError

# In VIA the user names the attributes. These are taken for the class, in this order.
_CLASS_ATTRIBUTES = "class classes label labels category name names type object objects".split()
_NOT_FILLED_IN = ("", "not_defined")  # VIA's demo project has the second as a default


def _recognise(path: Path, content: bytes) -> bool:
    return b"shape_attributes" in content or b'"_via_img_metadata"' in content


def _read(source: Source, findings: Findings) -> Split:
    content, definitions = parse_json_or_csv(source.path), {}
    if source.path.suffix.lower() == ".csv":
        content = _images_of_rows(content)
    elif isinstance(content, dict):
        definitions = content.get("_via_attributes", {}).get("region", {})
        content = content.get("_via_img_metadata", content).values()
    images = [(image["filename"], _regions(image)) for image in content]
    attribute = _class_attribute([region for _, regions in images for region in regions])
    options = definitions.get(attribute, {}).get("options", {})
    described = {key: text for key, text in options.items() if key.isdecimal() and text}
    classes, records = ClassNames(), []
    for name, regions in images:
        if not regions:  # VIA lists every image that was opened, labelled or not
            findings.notes["images without a region were left out as not yet labelled"] += 1
            continue
        record = new_record(name, f"{source.path}, image {name}", [])
        for number, region in enumerate(regions, 1):
            with findings.blaming(f"{record['source']}, region {number}"):
                if region["shape_attributes"]["name"] == "point":
                    findings.notes[shapes.NO_AREA] += 1
                    continue
                values = _attributes(region)
                if attribute and attribute not in values:
                    raise ValueError(f"its attribute {attribute!r}, the class, is empty")
                value = values[attribute] if attribute else UNNAMED
                label = classes.index(described.get(value, value))
                record["annotations"].append(_read_shape(region["shape_attributes"], label))
        records.append(record)
    return classes.split(records)


def _images_of_rows(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    regions = defaultdict(list)
    for row in rows:
        shape = row["region_shape_attributes"]
        name = row.get("#filename") or row["filename"]  # VIA 1 has the first
        regions[name].append(shape and row | {"shape_attributes": shape})
    return [{"filename": name, "regions": own} for name, own in regions.items()]


def _regions(image: dict[str, Any]) -> list[dict[str, Any]]:
    regions = image.get("regions") or []
    return [r for r in (regions.values() if isinstance(regions, dict) else regions) if r]


def _attributes(region: dict[str, Any]) -> dict[str, str]:
    """Those that are filled in. A checkbox attribute is the boxes that are ticked."""
    values = {
        key: "+".join(box for box in sorted(value) if value[box])
        if isinstance(value, dict)
        else str("" if value is None else value).strip()
        for key, value in (region.get("region_attributes") or {}).items()
    }
    return {key: value for key, value in values.items() if value not in _NOT_FILLED_IN}


def _class_attribute(regions: list[dict[str, Any]]) -> str | None:
    values = defaultdict(list)
    for region in regions:
        for key, value in _attributes(region).items():
            values[key].append(value)
    if len(values) < 2:
        return next(iter(values), None)
    # One that most regions lack is a remark.
    usual = [key for key in values if len(values[key]) > len(regions) / 2] or list(values)
    named = [key for word in _CLASS_ATTRIBUTES for key in usual if fold(key) == word]
    if named or len(usual) == 1:
        return (named or usual)[0]
    raise UserError(
        f"any of the region attributes {', '.join(map(repr, usual))} could be the class. "
        "In VIA, rename the right one to `class`"
    )


def _read_shape(shape: dict[str, Any], label: int) -> Annotation:
    match shape["name"]:
        case "rect":
            return shapes.sized_box(label, [shape[key] for key in ("x", "y", "width", "height")])
        case "polygon" | "polyline":  # a polygon that was not closed is saved as a polyline
            points = zip(shape["all_points_x"], shape["all_points_y"], strict=True)
            return shapes.polygon(label, list(points))
        case "circle":
            return shapes.ellipse(label, [shape[key] for key in ("cx", "cy", "r", "r")])
        case "ellipse":
            degrees = math.degrees(shape.get("theta", 0))
            return shapes.ellipse(label, [shape[key] for key in ("cx", "cy", "rx", "ry")], degrees)
    raise ValueError(f"its shape {shape['name']!r} is none of VIA's")


FORMAT = Format("via", "VIA", (".json", ".csv"), _recognise, one_source_a_file, _read)
