"""The lines of YOLO's label files. What a line means can depend on the other lines of its split."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from detr_d2.data.datasets import shapes
from detr_d2.data.datasets.parsing import read_lines
from detr_d2.data.datasets.records import MALFORMED, Annotation, Findings, Record
from detr_d2.errors import UserError

_SLACK = 0.02  # of the image's side, for rounding and for boxes that were drawn by hand


class Line(NamedTuple):
    record: Record  # that it belongs to
    number: int
    label: int
    values: list[float]

    @property
    def place(self) -> str:
        return f"{self.record['source']}, line {self.number}"


def split_line(text: str) -> tuple[str, list[float]]:
    """The class, which may be words, and the numbers after it."""
    text = text.partition(" #")[0].replace('"', "")
    fields = text.replace(";", " ").split()
    decimal_commas = len(fields) >= 5 and not any(field.endswith(",") for field in fields)
    if "," in text and decimal_commas and not any(field.count(",") > 1 for field in fields):
        fields = [field.replace(",", ".") for field in fields]
    elif "," in text:
        fields = text.replace(",", " ").split()
    words = 1
    while words < len(fields) and not re.match(r"[-+.\d]|nan|inf", fields[words]):
        words += 1
    return " ".join(fields[:words]), [float(field) for field in fields[words:]]


def read_label_file(
    file: Path, record: Record, label_of: Callable[[str], int], findings: Findings
) -> list[Line]:
    lines = []
    record["relative"] = True
    with findings.blaming(file):
        for number, text in enumerate(read_lines(file), 1):
            if not text.strip(",; \t") or text.startswith("#"):
                continue
            try:
                name, values = split_line(text)
                if len(values) < 4:
                    raise ValueError(
                        f"it has {len(values)} numbers after the class: 4 make a box, 2n a polygon"
                    )
                lines.append(Line(record, number, label_of(name), values))
            except MALFORMED as error:
                findings.add(f"{file}, line {number}", error)
    return shapes.without_repeats(lines, ((line.label, *line.values) for line in lines), findings)


def add_objects(lines: list[Line], has_keypoints: bool, findings: Findings) -> None:
    """Puts each line's object into its record."""
    longer = [line for line in lines if len(line.values) > 6]
    if longer and not has_keypoints and _are_keypoints([line.values for line in longer]):
        raise UserError(
            f"{longer[0].place} looks like a box with keypoints. To read the boxes, declare them "
            "in a data.yaml, as in `kpt_shape: [17, 3]`"
        )
    if longer and not has_keypoints and all(_is_several_boxes(line.values) for line in longer):
        raise UserError(f"{longer[0].place} looks like several boxes. Give each a line of its own")
    if not has_keypoints and _is_extra_column_first(lines):
        lines = [_with_first_value_last(line) if len(line.values) % 2 else line for line in lines]
    triangles = not has_keypoints and _are_triangles(lines, beside_polygons=bool(longer))
    for line in lines:
        try:
            values = line.values[:4] if has_keypoints else line.values
            item = _read_object(line.label, values, triangles, findings)
            if max(item["bbox"]) > 2.5:
                raise ValueError("its coordinates look like pixels; YOLO's run from 0 to 1")
            line.record["annotations"].append(item)
        except MALFORMED as error:
            findings.add(line.place, error)


def _is_extra_column_first(lines: list[Line]) -> bool:
    """Whether a confidence or track stands before the box or polygon, and not after it."""
    fives = [line for line in lines if len(line.values) == 5]
    if not fives:
        # A polygon's first x lies near its others, while a confidence lies anywhere.
        rows = [line.values for line in lines if len(line.values) % 2]
        first, last = (sum(_gap(row[end], row[2:-1:2]) for row in rows) for end in (0, -1))
        return first > 2 * last + _SLACK * len(rows)
    if all(line.values[-1] % 1 == 0 for line in fives):
        return False
    misfits_before = sum(not _fits_as_box(line.values[1:]) for line in fives)
    misfits_after = sum(not _fits_as_box(line.values[:4]) for line in fives)
    if misfits_before >= max(misfits_after, 1):
        return False
    if misfits_after <= 4 * misfits_before:
        raise UserError(
            f"{fives[0].place} could have its confidence before or after the box. Remove that "
            "column from the label files"
        )
    return True


def _gap(value: float, others: list[float]) -> float:
    return max(min(others) - value, value - max(others), 0)


def _with_first_value_last(line: Line) -> Line:
    return line._replace(values=[*line.values[1:], line.values[0]])


def _read_object(
    label: int, values: list[float], triangles: bool, findings: Findings
) -> Annotation:
    is_box = len(values) < 6 or (len(values) == 6 and not (triangles and max(values) < 2))
    if len(values) > 4 and (is_box or len(values) % 2):
        findings.notes["lines have a confidence or track column, which was ignored"] += 1
    if is_box:
        return shapes.centred_box(label, values[:4])
    values = values[: len(values) // 2 * 2]
    if _is_box_then_polygon(values):
        values = values[4:]
    return shapes.polygon(label, values)


def _is_box_then_polygon(values: list[float]) -> bool:
    if len(values) < 10 or len(values) % 2:
        return False
    xs, ys = values[4::2], values[5::2]
    around = min(xs), min(ys), max(xs), max(ys)
    box = shapes.centred_box(0, values[:4])["bbox"]
    slack = min(_SLACK, min(values[2:4]) / 4)
    return all(abs(side - other) <= slack for side, other in zip(box, around, strict=True))


def _fits_as_box(values: list[float]) -> bool:
    return all(-_SLACK <= side <= 1 + _SLACK for side in shapes.centred_box(0, values[:4])["bbox"])


def _is_several_boxes(values: list[float]) -> bool:
    boxes = [values[start : start + 4] for start in range(0, len(values), 5)]
    has_classes = len(values) % 5 == 4 and all(label % 1 == 0 for label in values[4::5])
    return has_classes and all(_fits_as_box(box) and min(box) > 0 for box in boxes)


def _are_triangles(lines: list[Line], beside_polygons: bool) -> bool:
    """Six numbers are three corners, or a box with a confidence and a track."""
    sixes = [line for line in lines if len(line.values) == 6]
    if beside_polygons or not sixes:
        return True
    if any(all(line.values[column] % 1 == 0 for line in sixes) for column in (4, 5)):
        return False
    if not all(_fits_as_box(line.values) for line in sixes):
        return True
    if len(sixes) < len(lines):
        raise UserError(
            f"{sixes[0].place} could be a triangle or a box with two more columns. Remove the "
            "columns, or repeat the triangle's first corner at its end"
        )
    return False


def _are_keypoints(rows: list[list[float]]) -> bool:
    """Every object has as many: each x and y, perhaps with a visibility of 0, 1 or 2."""
    length = len(rows[0])
    if any(len(row) != length for row in rows) or all(map(_is_box_then_polygon, rows)):
        return False
    table = np.array(rows)  # [objects, numbers]
    if (length - 4) % 3 == 0 and np.isin(flags := table[:, 6::3], (0, 1, 2)).all():
        return bool((flags == 2).any()) or all(map(_fits_as_box, rows))
    if length % 2 or length < 10 or len(rows) < 3 or not all(map(_fits_as_box, rows)):
        return False
    centres, sizes = table[:, None, :2], table[:, None, 2:4]  # [objects, 1, 2]
    points = table[:, 4:].reshape(len(rows), -1, 2)  # [objects, points, 2]
    in_box = (np.abs(points - centres) <= sizes / 2 + _SLACK).all(2) | (points == 0).all(2)
    # A polygon's first corner is on its edge, while a box's centre is among its keypoints.
    surrounded = ((points < centres).any(1) & (points > centres).any(1)).all(1)
    return bool(in_box.all() and surrounded.mean() > 0.5)
