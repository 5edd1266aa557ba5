"""CVAT's own XML, for images and for video."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from detr_d2.data import masks
from detr_d2.data.datasets import shapes
from detr_d2.data.datasets.classes import ClassNames
from detr_d2.data.datasets.parsing import parse_xml, to_number, to_size
from detr_d2.data.datasets.records import Annotation, Findings, Record, Split, new_record
from detr_d2.data.datasets.sources import Format, Source, Tree, by_subset, one_source_a_file
from detr_d2.data.datasets.split_names import split_named

_WITH_AREA = ("box", "polygon", "ellipse", "mask")
Drawn = list[tuple[Any, str]]  # the elements on one image, each with its class


def _recognise(path: Path, content: bytes) -> bool:
    return b"<annotations" in content and bool(re.search(rb"<(image|track)\s", content))


def _group(format: Format, files: list[Path], tree: Tree) -> list[Source]:
    """A project's export has all its subsets in one file."""
    sources = []
    for source in one_source_a_file(format, files, tree):
        splits = {_split_of(e) for e in parse_xml(source.path).iterchildren("image", "track")}
        sources += by_subset(source, splits)
    return sources


def _split_of(element: Any) -> str:
    return split_named(element.get("subset", "")) or "train"


def _read(source: Source, findings: Findings) -> Split:
    root = parse_xml(source.path)
    classes = ClassNames()
    classes.declare(
        label.findtext("name")
        for label in root.iterfind("meta/*/labels/label")
        if label.findtext("type") not in ("tag", "points", "polyline", "skeleton", "cuboid")
    )
    records = []

    def add(name: str, size: tuple[int, int], drawn: Drawn) -> None:
        record = new_record(name, f"{source.path}, image {name}", [], size)
        with findings.blaming(record["source"]):
            _add_objects(record, drawn, classes, findings)
        records.append(record)

    frames: dict[int, Drawn] = defaultdict(list)
    for element in root.iterchildren("image", "track"):
        if source.part and _split_of(element) != source.part:
            continue
        if element.tag == "image":
            name, subset = element.attrib["name"], element.get("subset")
            drawn = [(shape, shape.get("label")) for shape in element if shape.tag != "tag"]
            size = to_size(element.get("width"), element.get("height"))
            add(f"{subset}/{name}" if subset else name, size, drawn)
            continue
        for shape in element:
            if shape.get("outside") != "1":
                frames[int(shape.attrib["frame"])].append((shape, element.get("label")))
    if frames and len(root.findall("meta/project/tasks/task")) > 1:
        raise ValueError("it has the tracks of several videos. Export it as `CVAT for images`")
    video = to_size(*(root.findtext(f"meta//original_size/{s}") for s in ("width", "height")))
    for frame in sorted(frames):
        add(f"frame_{frame:06d}", video, frames[frame])
    return classes.split(records)


def _add_objects(record: Record, drawn: Drawn, classes: ClassNames, findings: Findings) -> None:
    size = record["width"], record["height"]
    groups = defaultdict(list)
    for number, (element, name) in enumerate(drawn):
        if element.tag in _WITH_AREA:
            group = element.get("group_id", "0")
            item = _read_shape(element, classes.index(name), size)
            groups[number if group == "0" else (name, group)].append(item)
        else:
            findings.notes[shapes.NO_AREA] += 1
    for parts in groups.values():
        record["annotations"] += shapes.joined(parts, size)


def _read_shape(element: Any, label: int, size: tuple[int, int]) -> Annotation:
    fields = element.attrib
    degrees = to_number(fields.get("rotation", 0))
    if element.tag == "box":
        box = shapes.box(label, [fields[key] for key in ("xtl", "ytl", "xbr", "ybr")])
        return shapes.rotated_box(box, degrees)
    if element.tag == "ellipse":
        return shapes.ellipse(label, [fields[key] for key in ("cx", "cy", "rx", "ry")], degrees)
    if element.tag == "polygon":
        return shapes.polygon(label, re.split("[,;]", fields["points"].strip("; ")))
    # Runs of background and object in turn, row by row within the mask's own box.
    left, top, width, height = (int(fields[key]) for key in ("left", "top", "width", "height"))
    runs = [int(run) for run in fields["rle"].split(",")]
    masks.check_size(height, width)
    if min(runs) < 0 or sum(runs) != width * height:
        raise ValueError("the runs of its mask do not add up to the mask's box")
    patch = np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(height, width)
    return shapes.outlined(label, masks.encode_patch(patch, left, top, size[1], size[0]))


FORMAT = Format("cvat", "CVAT XML", (".xml",), _recognise, _group, _read)
