"""CSV with a row a box, as Roboflow, Kaggle, makesense and keras-retinanet have it."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from detr_d2.data.datasets import shapes
from detr_d2.data.datasets.classes import UNNAMED, ClassNames
from detr_d2.data.datasets.locating import fold
from detr_d2.data.datasets.parsing import read_text, to_size
from detr_d2.data.datasets.records import Annotation, Findings, Record, Split, new_record
from detr_d2.data.datasets.sources import Format, Source, Tree, by_subset, one_source_a_file
from detr_d2.data.datasets.split_names import split_named
from detr_d2.data.images import SUFFIXES
from detr_d2.errors import UserError

# Headers, in lower case and without anything but letters and digits. The first that is there wins.
_IMAGE = "filename file imagename imagepath imagefile imgname imgpath filepath path image img"
_IMAGE += " imageid imgid frame id"
_CLASS = "class classname label labelname category categoryname classes labels name type"
_CLASS += " species tag object objectname objectclass objecttype classid categoryid labelid"
_SPLIT = "split subset set"
_CROWD = "iscrowd isgroupof"
_NO_VALUE = ("", "nan", "na", "null", "none")
_BOXES = {
    "xmin ymin xmax ymax": shapes.box,
    "x1 y1 x2 y2": shapes.box,
    "x0 y0 x1 y1": shapes.box,
    "roix1 roiy1 roix2 roiy2": shapes.box,
    "left top right bottom": shapes.box,
    "bboxx1 bboxy1 bboxx2 bboxy2": shapes.box,
    "bboxx bboxy bboxwidth bboxheight": shapes.sized_box,
    "bboxx bboxy bboxw bboxh": shapes.sized_box,
    **{
        f"{position} {size}": kind
        for size in ("w h", "width height")
        for position, kind in {
            "x y": shapes.sized_box,
            "xmin ymin": shapes.sized_box,
            "left top": shapes.sized_box,
            "xcenter ycenter": shapes.centred_box,
            "cx cy": shapes.centred_box,
        }.items()
    },
    "bbox": shapes.sized_box,  # one cell, as in [x, y, width, height]
}
# Files without a header, by what their cells are: an image, a number, or any text.
_HEADERLESS = {
    "innnn.": "image xmin ymin xmax ymax class",
    "itnnnn": "image class xmin ymin xmax ymax",
    "innnn": "image xmin ymin xmax ymax",
    "inntnnnn": "image width height class xmin ymin xmax ymax",
    "innnntnn": "image xmin ymin xmax ymax class width height",
    ".nnnninn": "class x y w h image width height",
}
_TOP_ROWS = 50  # within which the header or the first box is
Row = tuple[int, list[str]]  # a line's number and its cells


class _Layout(NamedTuple):
    delimiter: str
    header: list[str]
    box: str  # a key of _BOXES
    first_line: int  # of the data

    def column(self, names: str) -> int | None:
        free = [name for name in names.split() if name not in self.box.split()]
        return next((self.header.index(name) for name in free if name in self.header), None)


def _rows(text: str, delimiter: str) -> Iterator[Row]:
    """Without empty ones."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num} is not CSV ({error})") from error


def _find_layout(text: str) -> _Layout | None:
    for delimiter in ",;\t|":
        for line, cells in islice(_rows(text[:100_000], delimiter), _TOP_ROWS):
            header = [re.sub(r"\(.*\)|[^a-z0-9]", "", cell.lower()) for cell in cells]
            kinds = "".join(map(_kind, cells)).rstrip("-")
            known = [names for shape, names in _HEADERLESS.items() if re.fullmatch(shape, kinds)]
            header, first_line = (known[0].split(), 1) if known else (header, line + 1)
            box = next((box for box in _BOXES if set(box.split()) <= set(header)), None)
            if box and set(_IMAGE.split()) & set(header):
                return _Layout(delimiter, header, box, first_line)
    return None


def _kind(cell: str) -> str:
    if cell.lower().endswith(SUFFIXES):
        return "i"
    return "n" if re.fullmatch(r"[-+]?[\d.,]+([eE][-+]?\d+)?", cell) else "t" if cell else "-"


def _recognise(path: Path, content: bytes) -> bool:
    return _find_layout(content[:100_000].decode("ascii", "replace")) is not None


def _group(format: Format, files: list[Path], tree: Tree) -> list[Source]:
    samples = [file for file in files if re.fullmatch("sample.?submission", fold(file.stem))]
    tree.leave_out(samples, "it only shows how to enter a competition")
    sources = []
    for source in one_source_a_file(format, [f for f in files if f not in samples], tree):
        splits = set()
        with suppress(UserError, ValueError):  # if the file is used, reading it reports this
            layout = _find_layout(read_text(source.path))
            if layout and layout.column(_SPLIT) is not None:
                splits = {_split_of(cells, layout) for _, cells in _read_table(source.path)[1]}
        sources += by_subset(source, splits)
    return sources


def _read_table(path: Path) -> tuple[_Layout, list[Row]]:
    text = read_text(path)
    if (layout := _find_layout(text)) is None:
        raise ValueError("it has no columns for an image and a box")
    rows, first_side = [], layout.box.split()[0]
    for line, cells in _rows(text, layout.delimiter):
        cells += [""] * (len(layout.header) - len(cells))
        side = cells[layout.header.index(first_side)]
        is_header = re.sub("[^a-z0-9]", "", side.lower()) == first_side
        is_remark = not any(cells[1:]) and _kind(cells[0]) == "t"
        if line >= layout.first_line and not (is_header or is_remark):  # joined files repeat them
            rows.append((line, cells))
    return layout, rows


def _split_of(cells: list[str], layout: _Layout) -> str:
    column = layout.column(_SPLIT)
    return split_named("" if column is None else cells[column]) or "train"


def _image_column(layout: _Layout, rows: list[Row]) -> int:
    """One that holds files' names comes before one of ids."""
    files = [i for _, cells in rows[:1] for i, cell in enumerate(cells) if _kind(cell) == "i"]
    named = layout.column(_IMAGE) or 0
    return files[0] if files and named not in files and "/" not in rows[0][1][files[0]] else named


def _class_column(layout: _Layout, rows: list[Row], image: int) -> int | None:
    """Under an unknown header, it is the column of words that differs within an image."""
    known = (layout.column(name) for name in _CLASS.split())
    if (label := next((i for i in known if i not in (None, image)), None)) is not None:
        return label
    images = {cells[image] for _, cells in rows}
    varying = [
        column
        for column, name in enumerate(layout.header)
        if name not in layout.box.split()
        and not name.endswith("id")
        and any(
            _kind(cells[column]) == "t" and cells[column].lower() not in _NO_VALUE
            for _, cells in rows
        )
        and len({(cells[image], cells[column]) for _, cells in rows}) > len(images)
    ]
    if len(varying) > 1:
        names = ", ".join(layout.header[column] for column in varying)
        raise UserError(
            f"any of the columns {names} could be the class. Call the right one `class`"
        )
    return varying[0] if varying else None


def _read(source: Source, findings: Findings) -> Split:
    layout, rows = _read_table(source.path)
    image, crowd = _image_column(layout, rows), layout.column(_CROWD)
    if (label := _class_column(layout, rows, image)) is None:
        findings.notes[f"tables have no column `class`, so the class is {UNNAMED!r}"] += 1
    sides = (
        layout.column("width imagewidth imgwidth"),
        layout.column("height imageheight imgheight"),
    )
    rows = [row for row in rows if not source.part or _split_of(row[1], layout) == source.part]
    classes = ClassNames()
    records: dict[str, Record] = {}
    for line, cells in shapes.without_repeats(rows, (tuple(row) for _, row in rows), findings):
        place = f"{source.path}, line {line}"
        box = [cells[layout.header.index(name)] for name in layout.box.split()]
        with findings.blaming(place):
            if not cells[image]:
                raise ValueError("it names no image")
            if cells[image] not in records:
                size = to_size(*(None if side is None else cells[side] for side in sides))
                records[cells[image]] = new_record(cells[image], place, [], size)
            if any(cell.strip("[]").lower() not in _NO_VALUE for cell in box):  # else it is empty
                index = classes.index_of_field(UNNAMED if label is None else cells[label])
                item = _read_box(layout.box, box, index)
                item["iscrowd"] = int(crowd is not None and cells[crowd] == "1")
                records[cells[image]]["annotations"].append(item)
    boxes = [item["bbox"] for record in records.values() for item in record["annotations"]]
    backwards = sum(x1 <= x0 or y1 <= y0 for x0, y0, x1, y1 in boxes)
    if layout.first_line == 1 and backwards > len(boxes) / 4:
        raise UserError(
            f"its columns are not {', '.join(layout.header)}. Add a header line that names them"
        )
    # Open Images has corners from 0 to 1. There, a plain x and y could be corner or centre.
    if _BOXES[layout.box] is not shapes.sized_box and all(max(box) <= 1.5 for box in boxes):
        for record in records.values():
            record["relative"] = True
    split = classes.split(list(records.values()), numbers_are_ids=True)
    if layout.first_line == 1 and layout.header[-1] == "class" and _may_end_in_a_side(split):
        raise UserError(
            "its last column may not be the class. Add a header line that names the columns, such "
            "as image,class,xmin,ymin,xmax,ymax"
        )
    return split


def _may_end_in_a_side(split: Split) -> bool:
    """Five numbers were read as a box and a class. They could be a class or a score, and a box."""
    names = [category.name for category in split.categories]
    if any(_kind(name) != "n" for name in names):
        return False
    if not all(name.isdecimal() for name in names):
        return True
    objects = [item for record in split.records for item in record["annotations"]]
    if all(record.get("relative") for record in split.records):  # a side would have decimals
        return False
    firsts = {item["bbox"][0] for item in objects}
    # With the box last, its ymax was taken for the class, and its ymin for xmax.
    as_ymax = sum(int(names[item["category_id"]]) > item["bbox"][2] for item in objects)
    return as_ymax > len(objects) / 2 or len(names) > 2 * len(firsts)


def _read_box(columns: str, cells: list[str], label: int) -> Annotation:
    if columns == "bbox":
        cells = cells[0].strip("[]()").replace(",", " ").split()
        if len(cells) != 4:
            raise ValueError("its bbox is not [x, y, width, height]")
    return _BOXES[columns](label, cells)


FORMAT = Format("csv", "CSV", (".csv", ".tsv"), _recognise, _group, _read)
