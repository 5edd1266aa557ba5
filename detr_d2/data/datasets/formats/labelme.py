"""labelme, and the tools that save as it does: one JSON file an image."""

import base64
import hashlib
import io
import json
import math
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from detr_d2.data import masks
from detr_d2.data.datasets import shapes
from detr_d2.data.datasets.archives import cache_folder
from detr_d2.data.datasets.classes import ClassNames
from detr_d2.data.datasets.parsing import parse_json, to_size
from detr_d2.data.datasets.records import (
    Annotation,
    Category,
    Findings,
    Record,
    Split,
    new_record,
    unique_names,
)
from detr_d2.data.datasets.sources import Format, Source, one_source_a_split
from detr_d2.files import replacing, write_text

_NOT_CLASSES = ("__ignore__", "_background_")


def _recognise(path: Path, content: bytes) -> bool:
    return b'"shapes"' in content and b'"imagePath"' in content


def _read(source: Source, findings: Findings) -> Split:
    classes, records = ClassNames(), []
    for file in source.files:
        with findings.blaming(file):
            content = parse_json(file)
            size = to_size(content.get("imageWidth"), content.get("imageHeight"))
            groups = defaultdict(list)
            for number, shape in enumerate(content["shapes"], 1):
                with findings.blaming(f"{file}, shape {number}"):
                    if item := _read_shape(shape, size, classes, findings):
                        group = shape.get("group_id")
                        key = number if group is None else (item["category_id"], group)
                        groups[key].append(item)
            objects = [item for parts in groups.values() for item in shapes.joined(parts, size)]
            record = new_record(content["imagePath"] or file.stem, file, objects, size)
            record |= {"label_file": str(file), "image_id": file.stem}
            if content.get("imageData"):
                record["embedded"] = partial(_save_embedded, file)
            records.append(record)
    return classes.split(records)


def _read_shape(
    shape: dict[str, Any], size: tuple[int, int], classes: ClassNames, findings: Findings
) -> Annotation | None:
    kind = (shape.get("shape_type") or "polygon").strip().lower()
    if shape["label"] in _NOT_CLASSES:
        findings.notes["shapes called __ignore__ or _background_ were left out"] += 1
        return None
    if kind in ("point", "points", "line", "linestrip"):
        findings.notes[shapes.NO_AREA] += 1
        return None
    label, points = classes.index(shape["label"]), np.array(shape["points"], dtype=float)
    if kind in ("polygon", "quadrilateral"):
        return shapes.polygon(label, points)
    if kind in ("rectangle", "oriented_rectangle", "rotation"):
        return shapes.box(label, masks.bounds([points]))
    if kind == "circle":
        centre, on_edge = points
        radius = math.dist(centre, on_edge)
        return shapes.ellipse(label, [*centre, radius, radius])
    if kind == "mask":
        left, top = map(round, points[0])
        with Image.open(io.BytesIO(base64.b64decode(shape["mask"])), formats=["PNG"]) as image:
            patch = np.array(image.convert("L")) > 0
        return shapes.outlined(label, masks.encode_patch(patch, left, top, size[1], size[0]))
    raise ValueError(f"its shape_type {kind!r} is none of labelme's")


def _save_embedded(file: Path) -> str:
    content = parse_json(file)
    data = base64.b64decode(content["imageData"])
    suffix = ".png" if data.startswith(b"\x89PNG") else ".jpg"
    path = cache_folder() / hashlib.sha256(data).hexdigest()[:20] / f"{file.stem}{suffix}"
    if not path.exists():
        with replacing(path) as scratch:
            scratch.write_bytes(data)
    return str(path)


def _write(folder: Path, classes: list[Category], splits: Mapping[str, list[Record]]) -> None:
    names = unique_names(classes)
    write_text(folder / "labels.txt", "".join(f"{name}\n" for name in names))  # for its --labels
    for record in (record for records in splits.values() for record in records):
        drawn = []
        for number, item in enumerate(record["annotations"], 1):
            parts = _as_shapes(item)
            common: dict[str, Any] = {
                "label": names[item["category_id"]],
                "group_id": number if len(parts) > 1 else None,
                "description": f"score {item['score']:.2f}" if "score" in item else "",
                "flags": {},
            }
            drawn += [common | part for part in parts]
        image = Path(record["file_name"])
        content: dict[str, Any] = {
            "version": "5.4.1",  # the first that every shape here is known to
            "flags": {},
            "shapes": drawn,
            "imagePath": image.name,
            "imageData": None,
            "imageHeight": record["height"],
            "imageWidth": record["width"],
        }
        # The folder appears only once it is whole, so no file need wait for the disk.
        image.with_suffix(".json").write_text(json.dumps(content))


def _as_shapes(item: Annotation) -> list[dict[str, Any]]:
    if "segmentation" not in item:
        return [{"shape_type": "rectangle", "points": [item["bbox"][:2], item["bbox"][2:]]}]
    if not isinstance(shape := item["segmentation"], dict):
        return [{"shape_type": "polygon", "points": polygon.tolist()} for polygon in shape]
    patch, left, top = masks.decode_patch(shape)
    png = io.BytesIO()
    Image.fromarray(patch).save(png, "PNG")
    corners = [[left, top], [left + patch.shape[1] - 1, top + patch.shape[0] - 1]]
    encoded = base64.b64encode(png.getvalue()).decode()
    return [{"shape_type": "mask", "points": corners, "mask": encoded}]


FORMAT = Format(
    "labelme", "labelme JSON", (".json",), _recognise, one_source_a_split, _read, _write, "{split}"
)
