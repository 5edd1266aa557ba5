"""YOLO as Ultralytics has it: a YAML file with classes and splits, and a text file an image."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from detr_d2.data import masks
from detr_d2.data.datasets.classes import checked_name
from detr_d2.data.datasets.formats.yolo_lines import add_objects, read_label_file
from detr_d2.data.datasets.locating import absolute, child, fold
from detr_d2.data.datasets.parsing import parse_yaml, read_lines
from detr_d2.data.datasets.records import (
    Annotation,
    Category,
    Findings,
    Record,
    Split,
    blame,
    clean_name,
    new_record,
)
from detr_d2.data.datasets.sources import Format, Source, Tree
from detr_d2.data.datasets.split_names import SPLIT_WORDS
from detr_d2.data.images import SUFFIXES, walk
from detr_d2.errors import UserError
from detr_d2.files import write_text

MAX_CLASSES = 100_000
_NOT_LABELS = ("classes.", "labels.", "readme", *(f"{word}." for word in SPLIT_WORDS))


def _recognise(path: Path, content: bytes) -> bool:
    keys = set(re.findall(rb"""(?:^|[\s{,])["']?(names|nc|train)["']?\s*:""", content))
    return b"names" in keys or keys == {b"nc", b"train"} or fold(path.stem) == "data"


def _group(format: Format, files: list[Path], tree: Tree) -> list[Source]:
    preferred = {file.parent for file in files if fold(file.stem) == "data"}
    others = [f for f in files if f.parent in preferred and fold(f.stem) != "data"]
    tree.leave_out(others, "there is a data.yaml beside it")
    sources = []
    for description in [file for file in files if file in tree.unclaimed]:
        splits = _described_splits(description, tree.notes)
        paired = {split: _pair_up(paths, description) for split, paths in splits.items()}
        if not any(file for pairs, _ in paired.values() for _, file in pairs):
            tree.claim([description])  # it may still name the classes of loose label files
            if splits:
                tree.leave_out([description], "its splits have no images with label files")
            continue
        for split, paths in splits.items():
            pairs, orphans = paired[split]
            labels = [file for _, file in pairs if file]
            tree.claim([*paths, *labels, *orphans])
            if labels or split != "test":
                files = [description, *paths]
                sources.append(Source(format, description, split, split, files, tree.root))
            else:
                tree.notes.append(f"{description}: its test split is not used, as it has no labels")
    # The description says what belongs to the dataset.
    homes = {source.path.parent: source.path for source in sources}
    strays = defaultdict(list)
    for file, owner in tree.unclaimed.items():
        home = next((folder for folder in file.parents if folder in homes), None)
        if home and owner and owner.name == "darknet":
            strays[homes[home]].append(file)
    for description, unused in strays.items():
        tree.leave_out(unused, f"no split of {description.name} has its image")
    return sources


def source_of_images(path: Path) -> Source | None:
    """For an entry that is a folder or list of images, below a description."""
    path = absolute(path)
    for folder in [path, *path.parents[:3]]:
        if description := find_description(folder):
            return Source(FORMAT, description, "", None, [description, path], folder)
    return None


def find_description(folder: Path) -> Path | None:
    files = [path for path in folder.glob("[!.]*") if path.suffix.lower() in FORMAT.suffixes]
    files.sort(key=lambda path: (fold(path.stem) != "data", path))
    return next((path for path in files if _recognise(path, path.read_bytes())), None)


def _described_splits(description: Path, notes: list[str]) -> dict[str, list[Path]]:
    content = _read_description(description)
    splits, lost = {}, {}
    for key, value in content.items():
        if (split := SPLIT_WORDS.get(fold(key))) and value not in ("", "null", "~", []):
            names = [str(name) for name in (value if isinstance(value, list) else [value])]
            paths = [_locate(description, str(content.get("path", "")), name) for name in names]
            if all(name.lower().endswith(SUFFIXES) for name in names):  # a missing one is counted
                paths = [p or description.parent / n for p, n in zip(paths, names, strict=True)]
            if absent := [name for name, path in zip(names, paths, strict=True) if not path]:
                lost[split] = f"{description}: `{key}: {absent[0]}` is not in {description.parent}"
            if any(paths):
                splits[split] = [path for path in paths if path]
    for split in list(lost) if lost or splits else ["train", "val", "test"]:
        if split not in splits and (folder := _usual_folder(description.parent, split)):
            splits[split] = [folder]
            if split in lost:
                notes.append(f"{lost.pop(split)}, so {folder} is used")
    if "train" in lost and splits:
        raise UserError(f"{lost['train']}. Correct the path.")
    notes += [f"{reason}, and is not used" for reason in lost.values()]
    if not splits and not lost and (images := child(description.parent, "images")).is_dir():
        return {"train": [images]}
    if "val" in splits and splits["val"] == splits.get("train"):
        del splits["val"]
    return splits


def _usual_folder(home: Path, split: str) -> Path | None:
    words = [word for word, meaning in SPLIT_WORDS.items() if meaning == split]
    layouts = [parts for word in words for parts in (["images", word], [word, "images"])]
    return next(filter(Path.is_dir, (functools.reduce(child, p, home) for p in layouts)), None)


def _pair_up(
    paths: list[Path], description: Path
) -> tuple[list[tuple[Path, Path | None]], list[Path]]:
    """Each image with its label file, and the label files whose image is gone."""
    images: list[Path] = []
    trees = []
    for path in dict.fromkeys(paths):
        if path.is_dir():
            images += map(Path, walk(path))
            trees.append(_label_folder(path))
        elif path.suffix.lower() in SUFFIXES:
            images.append(path)
        else:
            names = filter(None, read_lines(path))
            images += [_locate_listed(name, path, description) for name in names]
    images = list(dict.fromkeys(images))
    label_folders = {folder: _label_folder(folder) for folder in {i.parent for i in images}}
    owned = [Path(file) for tree in trees for file in walk(tree, (".txt",))]
    beside = [file for folder in set(label_folders.values()) for file in folder.glob("[!.]*")]
    by_name = {fold(str(file)): file for file in beside}
    pairs = [(i, by_name.get(fold(f"{label_folders[i.parent] / i.stem}.txt"))) for i in images]
    claimed = {file for _, file in pairs}
    orphans = [f for f in owned if f not in claimed and not fold(f.name).startswith(_NOT_LABELS)]
    return pairs, orphans


def _read(source: Source, findings: Findings) -> Split:
    description, *paths = source.files
    categories = read_categories(description)
    label_of = class_lookup(categories)
    pairs, orphans = _pair_up(paths, description)
    if pairs and not any(file for _, file in pairs):
        expected = _label_folder(pairs[0][0].parent, assume=True)
        raise UserError(f"none of its {len(pairs)} images has a label file in {expected}")
    records, lines = [], []
    for image, file in pairs:
        records.append(new_record(str(image), file or description, []))
        if file:
            lines += read_label_file(file, records[-1], label_of, findings)
        else:
            findings.notes["images without a label file were taken as empty"] += 1
    add_objects(lines, has_keypoints(description), findings)
    return Split(
        categories, records, unreadable=[blame(f, "its image is missing") for f in orphans]
    )


def class_lookup(categories: list[Category]) -> Callable[[str], int]:
    """From the first field of a line, a number or a name, to an index."""
    by_id = {category.id: index for index, category in enumerate(categories)}
    by_name = {fold(clean_name(c.name)): index for index, c in enumerate(categories)}

    @functools.cache
    def label_of(field: str) -> int:
        try:
            index = by_id.get(int(number)) if (number := float(field)) % 1 == 0 else None
        except ValueError:
            index = by_name.get(fold(clean_name(field)))
        if index is None:
            raise ValueError(f"class {field} is not among the {len(categories)} names")
        return index

    return label_of


def _read_description(path: Path) -> dict[str, Any]:
    if not isinstance(content := parse_yaml(path), dict):
        raise UserError(f"{path} has no `names`, the list of YOLO classes.")
    return content


def has_keypoints(description: Path) -> bool:
    return "kpt_shape" in _read_description(description)


def read_categories(description: Path) -> list[Category]:
    content = _read_description(description)
    declared = float(content.get("nc") or 0)
    names = content.get("names") or list(map(str, range(min(int(declared), MAX_CLASSES))))
    if not names or not isinstance(names, list | dict):
        raise UserError(f"{description} has no `names`, the list of YOLO classes.")
    pairs = names.items() if isinstance(names, dict) else enumerate(names)
    categories = sorted(Category(int(index), checked_name(name)) for index, name in pairs)
    if declared and declared != len(categories):
        raise UserError(f"{description} has `nc: {content['nc']}` but {len(categories)} names.")
    return categories


def _locate(description: Path, base: str, name: str) -> Path | None:
    """Paths are relative to wherever the author trained. Failing that, the longest tail wins."""
    base, name = base.replace("\\", "/"), name.replace("\\", "/")
    written = os.path.join(base, name)
    parts = [part for part in written.split("/") if part not in ("", ".", "..")]
    tails = []
    for start in range(len(parts)):
        tails.append(parts[start:])
        if fold(parts[start]) in SPLIT_WORDS and parts[start] in name.split("/"):
            break  # without it, the path would be another split's
        if os.path.isdir(description.parent / parts[start]) and parts[-1].lower().endswith(
            SUFFIXES
        ):
            break  # the image's folder is here, so a file of its name elsewhere is another photo
    # Roboflow's ../train/images means the folder beside the file, so the whole tail comes first.
    paths = [description.parent.joinpath(*tail) for tail in tails]
    paths.insert(1, absolute(description.parent / written))
    in_any_case = (functools.reduce(child, tail, description.parent) for tail in tails)
    return next(filter(os.path.exists, paths), None) or next(
        filter(os.path.exists, in_any_case), None
    )


def _locate_listed(name: str, listing: Path, description: Path) -> Path:
    if name.startswith("./") and os.path.exists(beside := listing.parent / name):
        return beside
    return _locate(description, "", name) or listing.parent / name


def _label_folder(images: Path, assume: bool = False) -> Path:
    """`labels` in place of the last `images` in the path, or else the images' own folder."""
    for folder in (images, *images.parents):
        labels = child(folder.parent, "labels") if fold(folder.name) == "images" else None
        if labels and (assume or labels.is_dir()):
            return functools.reduce(child, images.relative_to(folder).parts, labels)
    return images


def _write(folder: Path, classes: list[Category], splits: Mapping[str, list[Record]]) -> None:
    for split, records in splits.items():
        for record in records:
            size = np.array([record["width"], record["height"]])
            lines = [_as_line(item, size) for item in record["annotations"]]
            file = folder / "labels" / split / f"{Path(record['file_name']).stem}.txt"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text("".join(lines))
    content: dict[str, object] = {s or "train": f"images/{s}".rstrip("/") for s in splits}
    # Ultralytics insists on a validation split. Reading takes this one for none.
    content.setdefault("val", content.get("train"))
    content["names"] = {index: category.name for index, category in enumerate(classes)}
    write_text(folder / "data.yaml", yaml.safe_dump(content, allow_unicode=True, sort_keys=False))


def _as_line(item: Annotation, size: np.ndarray) -> str:
    if "segmentation" in item:
        points = (masks.to_one_polygon(item["segmentation"]) / size).clip(0, 1)
        if len(points) == 3:  # six numbers could be a box with two more columns
            points = points[[0, 1, 2, 0]]
    else:
        low, high = np.reshape(item["bbox"], (2, 2)) / size
        points = np.array([(low + high) / 2, high - low])
    return f"{item['category_id']} {' '.join(f'{value:.6f}' for value in points.ravel())}\n"


FORMAT = Format(
    "yolo",
    "YOLO",
    (".yaml", ".yml"),
    _recognise,
    _group,
    _read,
    _write,
    image_folder="images/{split}",
    names_images=False,
)
