"""KITTI: a text file an image, of whose 15 columns the class and the box in pixels are read."""

import re
from pathlib import Path

from detr_d2.data.datasets import shapes
from detr_d2.data.datasets.classes import ClassNames
from detr_d2.data.datasets.parsing import read_lines
from detr_d2.data.datasets.records import Findings, Split, new_record
from detr_d2.data.datasets.sources import Format, Source, one_source_a_split

# The class, 14 numbers, and perhaps a score.
_LINE = re.compile(r"([^\s\d#][^:]*?)((?:\s+[-+]?[\d.][-+\d.,eE]*){14,15})")
_LONGEST_LINE = 1000


def _recognise(path: Path, content: bytes) -> bool:
    start = content.lstrip()[:_LONGEST_LINE].decode("ascii", "replace").splitlines()
    match = _LINE.fullmatch(start[0].strip()) if start else None
    # The second number is a level of occlusion, where a YOLO polygon has a fraction.
    return bool(match and re.fullmatch(r"-?\d([.,]0*)?", match[2].split()[1]))


def _read(source: Source, findings: Findings) -> Split:
    classes, records = ClassNames(), []
    for file in source.files:
        record = new_record(file.stem, file, []) | {"label_file": str(file), "image_id": file.stem}
        records.append(record)
        with findings.blaming(file):
            lines = [(number, line) for number, line in enumerate(read_lines(file), 1) if line]
            for number, line in shapes.without_repeats(lines, (t for _, t in lines), findings):
                with findings.blaming(f"{file}, line {number}"):
                    if not (match := _LINE.fullmatch(line[:_LONGEST_LINE])):
                        raise ValueError("it is not a class and 14 numbers, as KITTI's lines are")
                    if match[1].lower() == "dontcare":
                        findings.notes["DontCare regions were left out"] += 1
                        continue
                    corners = match[2].replace(",", ".").split()[3:7]
                    record["annotations"].append(shapes.box(classes.index(match[1]), corners))
    return classes.split(records)


FORMAT = Format("kitti", "KITTI", (".txt",), _recognise, one_source_a_split, _read)
