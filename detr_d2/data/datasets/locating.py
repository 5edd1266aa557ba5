"""What the names of files and folders say about a dataset."""

import os
import re
import unicodedata
from pathlib import Path
from urllib.parse import unquote

from detr_d2.data.datasets.split_names import SPLIT_WORDS
from detr_d2.data.images import SUFFIXES, walk

LABEL_FOLDER = re.compile(r"(labels?|annotations?|annots?|anns?|xmls?|jsons?)(?![a-z])")
IMAGE_FOLDER = re.compile(r"((jpeg|png)?images?|imgs?|photos)(?![a-z])")
# Pictures of labels, which are named like the photos.
DRAWING_FOLDER = re.compile(
    r"(ped|seg_?|.*(instance|class|semantic)_?)?masks?|segmentation(s|class|object)?(png)?"
    r"|.*visuali[sz]ations?|trimaps|panoptic_.*"
    r"|(train|val|test)[a-z]*[_-]masks?|masks?[_-](train|val|test)[a-z]*"
)
UPLOAD_PREFIX = re.compile(r"(?<![^/])[0-9a-f]{8}(-|__)(?=[^/]*$)")  # Label Studio adds it


def child(folder: Path, name: str) -> Path:
    """folder / name, in whatever case it is spelled on disk."""
    if os.path.isdir(folder) and not os.path.exists(folder / name):
        return next((p for p in folder.iterdir() if fold(p.name) == fold(name)), folder / name)
    return folder / name


def fold(text: str) -> str:
    """macOS decomposes accents in file names, and Windows ignores their case."""
    return unicodedata.normalize("NFC", text).casefold()


def as_uploaded(stem: str) -> str:
    """What Label Studio keeps of a file's name."""
    return re.sub(r"[^-\w.]", "", fold(stem).replace(" ", "_"))


def photo_stems(label_file: Path) -> set[str]:
    """`a.txt`, `a.jpg.txt` and `0a1b2c3d-a.txt` may all be the labels of `a.jpg`."""
    stem = fold(label_file.stem)
    bare = os.path.splitext(stem)[0] if stem.endswith(SUFFIXES) else stem
    return {stem, bare, UPLOAD_PREFIX.sub("", fold(unquote(bare)))}


def absolute(path: str | Path) -> Path:
    return Path(os.path.abspath(path))


def holds_only_labels(folder: Path) -> bool:
    """Whether the images are to be looked for further up."""
    named = LABEL_FOLDER.fullmatch(fold(folder.name))
    return bool(named) or next(walk(folder), None) is None


def dataset_root(given: Path) -> Path:
    """The folder outside which no image is looked for by name, when the user gives `given`.

    It lies further up only where `given` is plainly a part: a folder such as `Annotations/`, or a
    file with no images beside it.
    """
    folder = absolute(given if given.is_dir() else given.parent)
    while _is_part(folder):
        folder = folder.parent
    return folder.parent if given.is_file() and holds_only_labels(folder) else folder


def _is_part(folder: Path) -> bool:
    name = fold(folder.name)
    if LABEL_FOLDER.fullmatch(name):
        return all(DRAWING_FOLDER.fullmatch(fold(Path(p).parent.name)) for p in walk(folder))
    named = name in ("imagesets", "main") or name.rstrip("0123456789") in SPLIT_WORDS
    return named and holds_only_labels(folder)
