"""The mark on a folder whose labels a model made, by which they are told from a person's."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from detr_d2.data.datasets.locating import absolute
from detr_d2.data.datasets.records import Category, Record, clean_name, printable
from detr_d2.data.fingerprints import compute_file_digest
from detr_d2.data.images import walk
from detr_d2.files import compute_digest, read_json, write_json, write_text

REVIEW_FILE = "REVIEWED"  # by the user, beside the mark
REVIEW_ADVICE = (
    "Unchanged pre-labels are never scored. Correct them or, if you have reviewed them, create an "
    f"empty file {REVIEW_FILE} in their directory."
)
_MARK = ".detr-d2-labels.json"
_README = "README.txt"
_CLASS_LISTS = ("data.yaml", "labels.txt")  # adding a class corrects no label
_LABEL_SUFFIXES = (".json", ".txt", ".yaml")


class Origin(NamedTuple):
    description: str  # such as "masks by SAM"
    awaits_correction: bool


class Prelabel(NamedTuple):
    """What a model wrote for one image."""

    file_name: str  # without its directory
    digest: int  # of the image file, as in its fingerprint
    size: list[int]  # width and height
    names: list[str] | None  # the class of each box; None if the model's labels are lost
    boxes: list[list[float]]


class Mark(NamedTuple):
    folder: Path
    origin: Origin
    files: set[Path]  # the label files that were written there
    edited_files: set[Path]  # those of them that have changed or are gone
    has_more_labels: bool  # in files that were added since
    prelabels: list[Prelabel] | None  # None in a mark that has only the hashes of the files
    class_names: list[str]

    @property
    def is_unchanged(self) -> bool:
        return not self.edited_files


def describe_prelabel(record: Record, classes: Sequence[Category]) -> Prelabel:
    with open(record["file_name"], "rb") as stream:
        digest = compute_file_digest(stream.read())
    return Prelabel(
        Path(record["file_name"]).name,
        digest,
        [record["width"], record["height"]],
        [clean_name(classes[item["category_id"]].name) for item in record["annotations"]],
        [[round(float(value), 2) for value in item["bbox"]] for item in record["annotations"]],
    )


def write_mark(
    folder: Path, origin: Origin, classes: Sequence[Category], prelabelled: Sequence[Record]
) -> None:
    """For a folder that holds nothing but the new dataset, of which these are the pre-labels."""
    files = map(Path, walk(folder, _LABEL_SUFFIXES))
    content = origin._asdict() | {
        "sha256": {file.relative_to(folder).as_posix(): compute_digest(file) for file in files},
        "class_names": [clean_name(category.name) for category in classes],
        "prelabels": [describe_prelabel(record, classes)._asdict() for record in prelabelled],
    }
    write_json(folder / _MARK, content)
    text = f"Model-labelled: {origin.description}.\n"
    write_text(folder / _README, f"{text}{REVIEW_ADVICE}\n" if prelabelled else text)


def find_mark(path: Path) -> Mark | None:
    """Of the dataset that a label file or folder belongs to."""
    path = absolute(path)
    folder = next((one for one in (path, *path.parents[:3]) if (one / _MARK).is_file()), None)
    if folder is None:
        return None
    content = read_json(folder / _MARK)
    origin = Origin(printable(content["description"]), bool(content["awaits_correction"]))
    present = set(map(Path, walk(folder, _LABEL_SUFFIXES)))
    digests = {folder / name: digest for name, digest in content["sha256"].items()}
    labels = digests.keys() - {folder / name for name in _CLASS_LISTS}
    edited = {
        file for file in labels if file not in present or compute_digest(file) != digests[file]
    }
    added = set(map(Path, walk(folder, (*_LABEL_SUFFIXES, ".xml", ".csv")))) - digests.keys()
    has_more_labels = any(file.name not in (_README, _MARK, "label_config.xml") for file in added)
    prelabels = None
    if "prelabels" in content:
        prelabels = [Prelabel(**fields) for fields in content["prelabels"]]
    class_names = content.get("class_names", [])
    return Mark(folder, origin, set(digests), edited, has_more_labels, prelabels, class_names)
