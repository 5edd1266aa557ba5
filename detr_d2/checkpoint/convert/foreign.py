"""Another project's file in our terms, with all that it records or that is usual for its kind."""

from typing import Any

from torch import Tensor

from detr_d2.checkpoint.convert.architecture import coco_classes, detr_facts, resnet_facts
from detr_d2.checkpoint.convert.hub_config import hub_facts, hub_pixel_statistics
from detr_d2.checkpoint.convert.names import translate
from detr_d2.checkpoint.convert.state_dict import find_state_dict, from_caffe2, is_caffe2
from detr_d2.checkpoint.description import CONVENTIONS
from detr_d2.checkpoint.portable_names import CLASS_HEAD, QUERIES, is_resnet, portable_tensors
from detr_d2.checkpoint.reading import WeightsFile
from detr_d2.data.datasets.records import Category

_IMAGENET = ("RGB", [123.675, 116.28, 103.53], [58.395, 57.12, 57.375])
_CAFFE = ("BGR", [103.53, 116.28, 123.675], [1.0, 1.0, 1.0])


def convert_foreign(name: str, file: WeightsFile) -> dict[str, Any]:
    """Fields of `Weights`."""
    facts = hub_facts(name, file.config)
    state = find_state_dict(file.content)
    renamed = from_caffe2(state) if is_caffe2(state) else state
    # Our own `Detr` has no description if Detectron2's checkpointer saved it.
    tensors = portable_tensors(renamed if QUERIES in state else translate(renamed))
    fields: dict[str, Any] = {"tensors": tensors, "facts": facts, "guesses": {}}
    if any(map(is_resnet, tensors)):
        facts |= resnet_facts(tensors)
        conventions, fields["is_native"] = _usual_conventions(file.content, state, tensors)
        fields["guesses"] |= zip(CONVENTIONS, conventions, strict=False)
    fields["guesses"] |= hub_pixel_statistics(file.config.get("pretrained_cfg", file.preprocessor))
    if QUERIES in tensors:
        facts |= detr_facts(tensors) | _official_facts(file.content)
        if "dc5" in name.lower().rpartition("/")[2]:  # the published files say it only there
            fields["guesses"]["MODEL.RESNETS.RES5_DILATION"] = 2
    if QUERIES in tensors and CLASS_HEAD in tensors:
        count = len(tensors[CLASS_HEAD]) - 1
        is_panoptic = count == 250 and facts["MODEL.MASK_ON"]  # the official panoptic models
        named = _named_classes(count, file.config.get("id2label") or {})
        fields["classes"] = named if named and not is_panoptic else coco_classes(count, is_panoptic)
        fields["classes_guessed"] = not named
        if is_panoptic:
            fields["guesses"]["MODEL.PANOPTIC_ON"] = True
    return fields


def _usual_conventions(
    content: dict[str, Any], state: dict[str, Tensor], tensors: dict[str, Tensor]
) -> tuple[tuple[Any, ...], bool]:
    """The values of `CONVENTIONS`, or none, and whether the file was made for stock Detectron2."""
    is_caffe = is_caffe2(state) or "blobs" in content
    has_detectron2_names = is_caffe or any("stem.conv1." in name for name in state)
    if QUERIES in tensors or not has_detectron2_names or content.get("__author__") == "torchvision":
        return (*_IMAGENET, False), False
    if any("bottom_up" in name for name in state) and _has_untrained_norm(tensors):
        return (*_IMAGENET, True), False  # Lightly's tutorial, whose frozen norms never move
    is_detector = not all(map(is_resnet, tensors))  # Detectron2's detectors default to Caffe's
    return (*_CAFFE, True) if is_caffe or is_detector else (), True


def _has_untrained_norm(tensors: dict[str, Tensor]) -> bool:
    mean = tensors.get("stem.conv1.norm.running_mean")
    if mean is None or mean.any():
        return False
    return bool((tensors["stem.conv1.norm.weight"] == 1).all())


def _official_facts(content: dict[str, Any]) -> dict[str, Any]:
    """The official training checkpoints keep their command line."""
    args, facts = content.get("args"), {}
    if nheads := getattr(args, "nheads", None):
        facts["MODEL.DETR.NHEADS"] = nheads
    if (dilation := getattr(args, "dilation", None)) is not None:
        facts["MODEL.RESNETS.RES5_DILATION"] = 2 if dilation else 1
    return facts


def _named_classes(count: int, id2label: dict[str, str]) -> list[Category]:
    names = {int(i): label for i, label in id2label.items() if not label.startswith("LABEL_")}
    return [Category(index, names.get(index, "N/A")) for index in range(count)] if names else []
