"""Any supported weights file as tensors under portable names, with what is known about them."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from detr_d2.checkpoint import description
from detr_d2.checkpoint.convert.foreign import convert_foreign
from detr_d2.checkpoint.portable_names import CLASS_HEAD, QUERIES, is_backbone, portable_tensors
from detr_d2.checkpoint.reading import read_file
from detr_d2.data.datasets.records import MALFORMED, Category
from detr_d2.errors import UserError
from detr_d2.modeling.operating_point import OperatingPoint


@dataclass
class Weights:
    name: str
    tensors: dict[str, Tensor]
    facts: dict[str, Any] = field(default_factory=dict)  # config values that the file settles
    guesses: dict[str, Any] = field(default_factory=dict)  # those usual for files of its kind
    is_native: bool = False  # made for stock Detectron2, whose own configs know its conventions
    classes: list[Category] | None = None
    classes_guessed: bool = False
    operating_point: OperatingPoint = field(default_factory=OperatingPoint)
    data_digest: str | None = None  # of what it was trained on
    description: dict[str, Any] = field(default_factory=dict)  # of our own files
    training: dict[str, Any] | None = None  # what resuming needs

    @property
    def is_detr(self) -> bool:
        return QUERIES in self.tensors

    @property
    def is_whole_detr(self) -> bool:
        return self.is_detr and CLASS_HEAD in self.tensors and any(map(is_backbone, self.tensors))


def described_weights(name: str, own: dict[str, Any]) -> Weights:
    """What is known of a model from its `description.describe` alone."""
    _describe_ours(weights := Weights(name, {}), {description.KEY: own})
    return weights


def read_weights(name: str) -> Weights:
    file = read_file(name)
    try:
        if description.KEY in file.content:
            # It lies beside a distilled backbone's tensors, where stock Detectron2 does not look.
            projection = file.content.get("projection", {})
            weights = Weights(name, portable_tensors(file.content["model"] | projection))
            _describe_ours(weights, file.content)
        else:
            weights = Weights(name, **convert_foreign(name, file))
    except MALFORMED as error:
        raise UserError(f"{name} is not a supported weights file: {error!r}") from error
    if not weights.tensors:
        raise UserError(f"{name} holds no weights.")
    return weights


def _describe_ours(weights: Weights, content: dict[str, Any]) -> None:
    own = weights.description = description.upgraded(content[description.KEY], weights.name)
    weights.facts = dict(own["config"])
    weights.classes = [Category(**category) for category in own["classes"]] or None
    weights.operating_point = OperatingPoint.from_dict(own)
    weights.data_digest = own["data_digest"]
    weights.training = content.get("training")
