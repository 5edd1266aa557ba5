"""YOLO's text files without a description of splits: Darknet, LabelImg, CVAT, Label Studio."""

import functools
import os
import re
from collections.abc import Callable
from pathlib import Path

from detr_d2.data.datasets.classes import ClassNames, checked_name
from detr_d2.data.datasets.formats import yolo
from detr_d2.data.datasets.formats.yolo_lines import add_objects, read_label_file, split_line
from detr_d2.data.datasets.locating import fold
from detr_d2.data.datasets.parsing import parse_json, read_lines
from detr_d2.data.datasets.records import Category, Findings, Split, new_record
from detr_d2.data.datasets.sources import Format, Source, Tree, one_source_a_split
from detr_d2.data.images import SUFFIXES, walk
from detr_d2.errors import UserError, bullet_list

# In the order of preference.
_NAMES_FILES = (
    "classes.txt",
    ".names",
    ".labels",
    "labels.txt",
    "names.txt",
    "class_list.txt",
    "notes.json",
)
# These come with Darknet and LabelImg, and so lie beside the user's own list.
_STOCK_NAMES = re.compile(r"(coco\d*|voc|9k|openimages)\.names|predefined_classes\.txt")


def _recognise(path: Path, content: bytes) -> bool:
    lines = (line.strip() for line in content[:20_000].decode("ascii", "replace").splitlines())
    first = next((line for line in lines if line and not line.startswith("#")), "")
    try:
        name, values = split_line(first)
    except ValueError:
        return False
    in_shares = all(-1 < value < 2 for value in values[:4])
    is_box = name.isdecimal() and len(values) == 4  # in pixels, which reading will point out
    return len(values) >= 4 and (in_shares or is_box) and not name.lower().endswith(SUFFIXES)


def _group(format: Format, files: list[Path], tree: Tree) -> list[Source]:
    # Tables of numbers that are named like no image, such as a training's results, are no labels.
    labelled = {file.parent for file in files if tree.has_image_named_like(file)}
    beyond_the_tree = not tree.images
    sources = one_source_a_split(
        format, [file for file in files if file.parent in labelled or beyond_the_tree], tree
    )
    if sources:
        tree.claim([file for file in tree.unclaimed if _is_names_file(file)])
    return sources


def _read(source: Source, findings: Findings) -> Split:
    classes = ClassNames()
    names_in = functools.cache(_names_file_in)
    anywhere = functools.cache(_only_names_file)

    @functools.cache
    def names_file(folder: Path) -> Path | None:
        folders = [f for f in (folder, *folder.parents) if f.is_relative_to(source.root)]
        return next(filter(None, map(names_in, folders)), None) or anywhere(source.root)

    @functools.cache
    def lookup(file: Path | None) -> Callable[[str], int]:
        if file is None:
            return classes.index_of_field
        categories = _read_names(file)
        classes.declare(category.name for category in categories)
        label_of = yolo.class_lookup(categories)
        return functools.cache(lambda field: classes.index(categories[label_of(field)].name))

    records, lines = [], []
    for file in source.files:
        records.append(new_record(file.stem, file, []) | {"label_file": str(file)})
        records[-1]["image_id"] = file.stem
        lines += read_label_file(file, records[-1], lookup(names_file(file.parent)), findings)
    used = set(filter(None, {names_file(file.parent) for file in source.files}))
    described = [file for file in used if file.suffix.lower() in yolo.FORMAT.suffixes]
    add_objects(lines, any(map(yolo.has_keypoints, described)), findings)
    split = classes.split(records, numbers_are_ids=True)
    if not used and split.has_ids:
        findings.notes["label files have no classes.txt, so classes are numbers"] += len(records)
    split.has_ids |= len(used) == 1
    return split


def _preference(name: str) -> int | None:
    return next((i for i, end in enumerate(_NAMES_FILES) if fold(name).endswith(end)), None)


def _is_names_file(path: Path) -> bool:
    if path.name.startswith(".") or _preference(path.name) is None or not path.is_file():
        return False
    content = path.read_bytes()
    return b'"categories"' in content if path.suffix == ".json" else not _recognise(path, content)


def _names_file_in(folder: Path) -> Path | None:
    names = sorted(name for name in os.listdir(folder) if _preference(name) is not None)
    files = list(filter(_is_names_file, (folder / name for name in names)))
    best = min(map(_rank, files), default=None)
    return _agreed([file for file in files if _rank(file) == best]) or yolo.find_description(folder)


def _rank(file: Path) -> tuple[bool, int, bool]:
    name = fold(file.name)
    is_usual = name in (*_NAMES_FILES, "obj.names")
    return bool(_STOCK_NAMES.fullmatch(name)), _preference(name) or 0, not is_usual


def _only_names_file(root: Path) -> Path | None:
    """One that is neither beside nor above the labels."""
    files = list(filter(_is_names_file, map(Path, walk(root, _NAMES_FILES))))
    folders = {Path(file).parent for file in walk(root, yolo.FORMAT.suffixes)}
    return _agreed(files or sorted(filter(None, map(yolo.find_description, folders))))


def _agreed(files: list[Path]) -> Path | None:
    if len(files) > 1 and len({tuple(_read_names(file)) for file in files}) > 1:
        raise UserError(
            f"put the right list of classes beside the labels, as classes.txt:{bullet_list(files)}"
        )
    return files[0] if files else None


def _read_names(file: Path) -> list[Category]:
    if file.suffix.lower() in yolo.FORMAT.suffixes:
        return yolo.read_categories(file)
    if file.suffix.lower() == ".json":
        entries = parse_json(file)["categories"]
        return sorted(Category(int(entry["id"]), checked_name(entry["name"])) for entry in entries)
    lines = "\n".join(read_lines(file)).strip().split("\n")
    names = lines if any(lines[1::2]) else lines[::2]  # line ends may have been doubled
    if len(names) > 1 and not all(names):  # some tools count such a line, and others do not
        raise UserError(f"{file} has an empty line among its classes. Name or remove it.")
    names = names[0].split(",") if len(names) == 1 else names
    unnumbered = [re.sub(rf"^{index}[\s:,]+", "", name) for index, name in enumerate(names)]
    if all(bare != name for bare, name in zip(unnumbered, names, strict=True)):
        names = unnumbered
    return [Category(index, name.strip()) for index, name in enumerate(names) if name]


FORMAT = Format("darknet", "YOLO", (".txt",), _recognise, _group, _read)
