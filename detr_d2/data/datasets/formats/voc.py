"""Pascal VOC: one XML file an image."""

import math
import re
from pathlib import Path
from typing import Any

from detr_d2.data.datasets import shapes
from detr_d2.data.datasets.classes import ClassNames
from detr_d2.data.datasets.parsing import parse_xml, to_number, to_size
from detr_d2.data.datasets.records import Annotation, Findings, Split, new_record
from detr_d2.data.datasets.sources import Format, Source, one_source_a_split

_SIDES = ("xmin", "ymin", "xmax", "ymax")
_TURNED = ("cx", "cy", "w", "h", "angle")
_CORNER = re.compile(r"[xy]\d*")


def _recognise(path: Path, content: bytes) -> bool:
    return bool(re.search(rb"<annotation[\s>/]", content)) and b"<annotations" not in content


def _read(source: Source, findings: Findings) -> Split:
    classes, records = ClassNames(), []
    for file in source.files:
        with findings.blaming(file):
            root = parse_xml(file)
            if root.tag != "annotation":
                raise ValueError(f"it starts with <{root.tag}>, where Pascal VOC has <annotation>")
            # MIT's LabelMe keeps what was deleted.
            elements = root.xpath("(object | objects/object)[not(deleted = 1)]")
            objects = [item for element in elements for item in _read_objects(element, classes)]
            size = to_size(root.findtext("size/width"), root.findtext("size/height"))
            record = new_record(root.findtext("filename") or file.stem, file, objects, size)
            # The name inside the file goes stale when a pair is renamed.
            records.append(record | {"label_file": str(file), "image_id": file.stem})
    return classes.split(records)


def _read_objects(element: Any, classes: ClassNames) -> list[Annotation]:
    """Some converters put all boxes of a class into one element."""
    label = classes.index(_text(element, "name"))
    # Roboflow numbers the corners of a polygon, and MIT's LabelMe has a <pt> for each.
    fields = (field for field in element.iterfind("polygon//*") if _CORNER.fullmatch(field.tag))
    corners = [to_number(field.text) for field in fields]
    boxes = [
        shapes.box(label, [_text(element, f"bndbox[{number + 1}]/{side}") for side in _SIDES])
        for number in range(len(element.findall("bndbox")))
    ]
    if corners:
        outline = shapes.polygon(label, corners)
        return [outline | {"bbox": boxes[0]["bbox"]} if boxes else outline]
    if not boxes and element.find("robndbox") is not None:  # roLabelImg
        *upright, radians = (to_number(_text(element, f"robndbox/{key}")) for key in _TURNED)
        return [shapes.rotated_box(shapes.centred_box(label, upright), math.degrees(radians))]
    if not boxes:
        raise KeyError("bndbox")
    for attribute in element.iterfind("attributes/attribute"):  # as CVAT exports a turned box
        if attribute.findtext("name") == "rotation":
            return [shapes.rotated_box(box, to_number(_text(attribute, "value"))) for box in boxes]
    return boxes


def _text(element: Any, path: str) -> str:
    if text := (element.findtext(path) or "").strip():
        return text
    raise KeyError(path)


FORMAT = Format("voc", "Pascal VOC XML", (".xml",), _recognise, one_source_a_split, _read)
