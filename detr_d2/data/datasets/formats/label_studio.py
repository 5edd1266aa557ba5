"""Label Studio's own exports: JSON, JSON-MIN and CSV. Coordinates are percent of the image."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import numpy as np
from lxml import etree

from detr_d2.data import masks
from detr_d2.data.datasets import shapes
from detr_d2.data.datasets.classes import UNNAMED, ClassNames
from detr_d2.data.datasets.formats import label_studio_brush as brush
from detr_d2.data.datasets.parsing import parse_json_or_csv, to_number, to_size
from detr_d2.data.datasets.records import (
    Annotation,
    Category,
    Findings,
    Record,
    Split,
    new_record,
    unique_names,
)
from detr_d2.data.datasets.sources import Format, Source, one_source_a_file
from detr_d2.data.images import SUFFIXES
from detr_d2.files import write_json, write_text

Region = dict[str, Any]  # all that is said of one shape, as JSON-MIN has it
_TOOLS = ("RectangleLabels", "PolygonLabels", "BrushLabels")
_CLASS_KEYS = (*map(str.lower, _TOOLS), "ellipselabels", "labels", "choices")
_SHAPE_KEYS = {"x", "points", "rle"}
_OUR_MODEL = "detr-d2"
_LABELLED_TWICE = "tasks were labelled more than once: the ground truth or last counts"


def _recognise(path: Path, content: bytes) -> bool:
    is_task = b'"data"' in content and re.search(rb'"result"\s*:\s*\[', content)
    return bool(is_task) or (b'"original_width"' in content and b'labels"' in content)


def _read(source: Source, findings: Findings) -> Split:
    content = parse_json_or_csv(source.path)
    classes = ClassNames()
    records: dict[str, Record] = {}
    for number, task in enumerate(content if isinstance(content, list) else [content], 1):
        place = f"{source.path}, task no. {number}"
        with findings.blaming(place):
            regions = _regions(task, findings)
            if regions is None:
                findings.notes["tasks that were skipped or never submitted were left out"] += 1
                continue
            record = new_record(_image_name(task.get("data", task)), place, [])
            if sized := next((region for region in regions if "original_width" in region), None):
                size = to_size(sized["original_width"], sized["original_height"])
                record["width"], record["height"] = size
            elif any(region.get("rotation") for region in regions):
                raise KeyError("original_width")
            else:  # as regions that were imported by a script
                size, record["relative"] = (1, 1), True
            for region in regions:
                if item := _read_region(region, size, classes):
                    record["annotations"].append(item)
                else:
                    findings.notes[shapes.NO_AREA] += 1
            if record["file_name"] in records:  # JSON-MIN has a task for each annotator
                findings.notes[_LABELLED_TWICE] += 1
            records[record["file_name"]] = record
    return classes.split(list(records.values()))


def _image_name(data: dict[str, Any]) -> str:
    texts = [value for value in data.values() if isinstance(value, str)]
    paths = (text for text in texts if any(end in unquote(text).lower() for end in SUFFIXES))
    return data["image"] if "image" in data else next(paths, None) or data["image"]


def _regions(task: dict[str, Any], findings: Findings) -> list[Region] | None:
    """None if nobody has labelled the task. Predictions are not labels until they are submitted."""
    if "data" not in task:
        lists = (value for value in task.values() if isinstance(value, list))
        found = [r for values in lists for r in values if isinstance(r, dict)]
        drawn = [region for region in found if region.keys() & _SHAPE_KEYS]
        return drawn if drawn or task.get("annotation_id") else None
    versions = task.get("annotations") or task.get("completions") or []
    if task.keys() == {"data", "predictions"}:  # as we wrote it; an export has more
        versions = [one for one in task["predictions"] if one.get("model_version") == _OUR_MODEL]
    submitted = [version for version in versions if not version.get("was_cancelled")]
    if not submitted:
        return None
    if len(submitted) > 1:
        findings.notes[_LABELLED_TWICE] += 1
    chosen = max(
        reversed(submitted), key=lambda v: (bool(v.get("ground_truth")), v.get("updated_at") or "")
    )
    # A shape and its class may be two results with one id.
    regions: dict[object, Region] = defaultdict(dict)
    for number, result in enumerate(chosen["result"]):
        if "original_width" in result or result.get("value", {}).keys() & _SHAPE_KEYS:
            regions[result.get("id") or number] |= result | result["value"]
    return list(regions.values())


def _read_region(region: Region, size: tuple[int, int], classes: ClassNames) -> Annotation | None:
    is_polygon = "points" in region and region.get("closed", True)
    if not (is_polygon or region.keys() & {"rle", "radiusX", "height"}):
        return None
    keys = [key for key in _CLASS_KEYS if key in region]
    label = classes.index(next((region[k][0] for k in keys if region[k]), "" if keys else UNNAMED))
    percent = np.array(size) / 100  # in pixels
    degrees = to_number(region.get("rotation") or 0)

    def in_pixels(*names: str) -> np.ndarray:
        return (np.reshape([to_number(region[name]) for name in names], (2, 2)) * percent).ravel()

    if "rle" in region:
        return shapes.outlined(label, masks.encode(brush.decode(region["rle"], size[1], size[0])))
    if is_polygon:
        return shapes.polygon(label, np.array(region["points"], float).reshape(-1, 2) * percent)
    if "radiusX" in region:
        return shapes.ellipse(label, in_pixels("x", "y", "radiusX", "radiusY"), degrees)
    box = shapes.sized_box(label, in_pixels("x", "y", "width", "height"))
    return shapes.rotated_box(box, degrees, pivot=box["bbox"][:2])


def _write(folder: Path, classes: list[Category], splits: Mapping[str, list[Record]]) -> None:
    names = unique_names(classes)
    used = {_TOOLS[0].lower()}
    for split, records in splits.items():
        tasks = []
        for record in records:
            results = [
                {"id": f"object{number}"} | _as_result(item, record, names)
                for number, item in enumerate(record["annotations"], 1)
            ]
            used.update(result["type"] for result in results)
            path = quote(Path(record["file_name"]).relative_to(folder).as_posix())
            task: dict[str, Any] = {"data": {"image": f"/data/local-files/?d={path}"}}
            if record.get("is_predicted"):
                task["predictions"] = [{"model_version": _OUR_MODEL, "result": results}]
            else:
                task["annotations"] = [{"result": results}]
            tasks.append(task)
        write_json(folder / split / "tasks.json", tasks)

    view = etree.Element("View")
    etree.SubElement(view, "Image", name="image", value="$image")
    for tool in _TOOLS:
        if tool.lower() in used:
            control = etree.SubElement(view, tool, name=tool.lower(), toName="image")
            control.extend(etree.Element("Label", value=name) for name in names)
    write_text(folder / "label_config.xml", etree.tostring(view, encoding=str, pretty_print=True))


def _as_result(item: Annotation, record: Record, names: list[str]) -> dict[str, Any]:
    width, height = record["width"], record["height"]
    percent = np.array([width, height]) / 100
    shape = item.get("segmentation")
    value: dict[str, Any]
    if shape is None:
        (x0, y0), (x1, y1) = (np.reshape(item["bbox"], (2, 2)) / percent).tolist()
        kind = "rectanglelabels"
        value = {"x": x0, "y": y0, "width": x1 - x0, "height": y1 - y0, "rotation": 0}
    elif isinstance(shape, list) and (len(shape) == 1 or record.get("is_predicted")):
        points = masks.to_one_polygon(shape) / percent
        kind, value = "polygonlabels", {"points": points.tolist(), "closed": True}
    else:
        mask = masks.decode(masks.to_rle(shape, height, width))
        kind, value = "brushlabels", {"format": "rle", "rle": brush.encode(mask)}
    result = {
        "type": kind,
        "from_name": kind,
        "to_name": "image",
        "original_width": width,
        "original_height": height,
        "image_rotation": 0,
        "value": value | {kind: [names[item["category_id"]]]},
    }
    return result | {"score": item["score"]} if "score" in item else result


FORMAT = Format(
    "labelstudio", "Label Studio", (".json", ".csv"), _recognise, one_source_a_file, _read, _write
)
