"""The record type that every reader gives, and what is found wrong on the way."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

from detr_d2.errors import UserError, bullet_list

# "any" keeps the masks that there are and asks for none, as converting a dataset needs.
Task = Literal["boxes", "masks", "panoptic", "any"]
# What unpacking a record of the wrong shape raises.
MALFORMED = (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError)
# Terminal sequences, control codes, marks that reorder or hide text, and halves of characters.
_UNPRINTABLE = re.compile(
    r"\x1b\[[0-9;?]*[A-Za-z]"
    r"|[\x00-\x08\x0e-\x1f\x7f-\x9f\u200b\u202a-\u202e\u2066-\u2069\ufeff\ud800-\udfff]"
)


class Category(NamedTuple):
    id: int | str  # as the user's files have it
    name: str
    is_thing: bool = True


class Annotation(TypedDict):
    bbox: list[float]  # x0, y0, x1, y1 in pixels of the upright image
    category_id: int  # index into the list of categories
    iscrowd: int
    area: NotRequired[float]
    segmentation: NotRequired[Any]  # polygons or RLE
    segment_id: NotRequired[int]  # in the record's panoptic PNG
    own_fields: NotRequired[dict[str, Any]]  # of a registered set, for its user's mapper
    score: NotRequired[float]  # of a prediction that is written out as a label


class Record(TypedDict):
    file_name: str
    image_id: int | str
    width: int  # 0 until validation where the labels give no size
    height: int
    annotations: list[Annotation]
    source: str  # names the label file and the record in messages
    fingerprint: NotRequired[bytes]  # from validation on, as is `levels`; see `ImageInfo`
    levels: NotRequired[tuple[float, float] | None]
    own_fields: NotRequired[dict[str, Any]]
    is_predicted: NotRequired[bool]  # an unchanged pre-label, which nobody has reviewed
    relative: NotRequired[bool]  # until validation: coordinates are shares of the image
    drawn_upright: NotRequired[bool]  # until validation: whatever size the labels declare
    label_file: NotRequired[str]  # until the image is found: the file that is named like it
    embedded: NotRequired[Callable[[], str]]  # likewise: saves the copy that the labels hold
    pan_seg_file_name: NotRequired[str]
    pan_seg_orientation: NotRequired[int]  # EXIF orientation that turns that PNG upright


@dataclass
class Split:
    categories: list[Category]
    records: list[Record]
    has_ids: bool = True  # False where the files name their classes, and the ids are made up
    unreadable: list[str] = field(default_factory=list)  # a line for each image left out


@dataclass
class Findings:
    """Collects all that is wrong with a dataset, so that the user hears of it in one message."""

    problems: list[str] = field(default_factory=list)
    notes: Counter[str] = field(default_factory=Counter)

    def add(self, source: object, error: object) -> None:
        self.problems.append(blame(source, error))

    @contextmanager
    def blaming(self, source: object) -> Iterator[None]:
        """Turn a malformed record or file into a problem, and go on."""
        try:
            yield
        except (UserError, OSError, *MALFORMED) as error:
            self.add(source, error)

    def raise_problems(self) -> None:
        if problems := list(dict.fromkeys(self.problems)):
            raise UserError(
                f"The data cannot be used. Correct or remove these records ({len(problems)}):"
                + bullet_list(problems, 200)
            )


def blame(source: object, error: object) -> str:
    """One line that names a file or record, and what is wrong with it."""
    reason = f"the field {error} is missing" if isinstance(error, KeyError) else str(error)
    return printable(reason if reason.startswith(str(source)) else f"{source}: {reason}")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub("", text)


def new_record(
    image: str, source: object, annotations: list[Annotation], size: tuple[int, int] = (0, 0)
) -> Record:
    """`image` is the name that the labels give. `size` is width and height, if they give it."""
    if not isinstance(image, str):
        raise ValueError(f"its image is called {image!r}")
    stem = os.path.splitext(image.replace("\\", "/").rpartition("/")[2])[0]
    return Record(
        file_name=image,
        image_id=stem,
        width=size[0],
        height=size[1],
        annotations=annotations,
        source=str(source),
    )


def clean_name(name: object) -> str:
    """Spellings that look alike, as accents and spaces from different keyboards do, are one."""
    return " ".join(unicodedata.normalize("NFC", printable(str(name))).split())


def unique_names(categories: list[Category]) -> list[str]:
    """Class names, with the id added where two classes share one."""
    counts = Counter(category.name for category in categories)
    return [c.name if counts[c.name] == 1 else f"{c.name} ({c.id})" for c in categories]
