"""Filling a model from weights files, so that nothing is ever silently left random."""

import logging
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from detr_d2.checkpoint.portable_names import (
    CLASS_HEAD,
    QUERIES,
    REGION_HEAD,
    is_resnet,
    model_slots,
)
from detr_d2.checkpoint.weights import Weights
from detr_d2.data.datasets.classes import list_names, match_classes
from detr_d2.data.datasets.records import Category
from detr_d2.errors import UserError, bullet_list
from detr_d2.modeling.class_terms import SoftmaxTerms

logger = logging.getLogger(__name__)

Slots = list[tuple[str, Tensor]]

_DETR_PARTS = {
    "input_proj": "transformer",
    "position": "transformer",
    "transformer": "transformer",
    "query_embed": "queries",
    "class_embed": "class head",
    "region_head": "class head",
    "projection": "projection",
    "teacher": "teacher",
    "region_classifier": "region classifier",
    "novelty_filter": "novelty filter",
    "bbox_embed": "box head",
    "box_refiner": "box refiner",
    "mask_head": "mask head",
}
_SIMCLR_PARTS = {"distillation": "projection", "drift_proj": "input projection"}
# The layers whose shape depends on the backbone's channels.
_BACKBONE_READERS = {
    "network.input_proj.": "input projection",
    "network.region_head.": "region head",
    "network.mask_head.adapters.": "mask head's adapters",
    "network.mask_head.encoder.laterals.": "mask head's adapters",
    "network.box_refiner.encoder.laterals.": "box refiner's adapters",
}
# The layers of stock detectors whose shape depends on the number of classes.
_PER_CLASS = ("roi_heads.box_predictor.", "roi_heads.mask_head.predictor.", "head.cls_score.")


def load_weights(
    model: nn.Module,
    sources: Sequence[Weights],
    classes: Sequence[Category],
    complete: bool = False,
) -> None:
    """Each part of the model comes whole from the first source that has it, or starts fresh.

    With `complete`, for evaluation and prediction, no part may start fresh.
    """
    parts: dict[str, Slots] = defaultdict(list)
    for name, slot in model_slots(model.state_dict(keep_vars=True)):
        parts[_part_of(name)].append((name, slot))
    has_resnet = "backbone" in parts

    softmax = isinstance(getattr(model, "class_terms", None), SoftmaxTerms)
    origins, fresh = defaultdict(list), []
    for part, slots in parts.items():
        if part == "rest of backbone" and not has_resnet:
            part = "backbone"
        source = next((w for w in sources if any(name in w.tensors for name, _ in slots)), None)
        if part == "region classifier" and not complete and not _fits(source, classes, slots):
            continue  # it starts without effect, and the trainer fits it
        if part == "novelty filter" and not _fits(source, classes, slots):
            continue  # likewise, and a model is whole without it
        if source is None:
            fresh.append(part)
            continue
        tensors, remark = source.tensors, ""
        misfits = _surplus(tensors, part, slots)
        if not complete:
            for prefix in _readers_of_other_channels(tensors, slots):
                fresh.append(_BACKBONE_READERS[prefix])
                slots = [(name, slot) for name, slot in slots if not name.startswith(prefix)]
        if part == "class head" and not complete:
            tensors, remark = _fit_class_head(source, classes, dict(slots), softmax)
            _log_dropped_classes(source, classes)
        elif part == "queries" and not complete:
            tensors, remark = _grow_queries(source, len(slots[0][1]))
        if not tensors:
            fresh.append(part + remark)
            continue
        if misfits := _copy(tensors, slots) + misfits:
            raise UserError(
                f"The {part} in {source.name} does not fit the config. Use the config that it "
                f"was trained with, or other weights:{bullet_list(misfits, 5)}"
            )
        origins[source.name].append(part + remark)

    if sources and sources[0].name not in origins:
        example = next(iter(sources[0].tensors))
        raise UserError(
            f"Nothing in {sources[0].name} fits this model; its names look like {example}."
        )
    if complete and fresh:
        raise UserError(
            f"{sources[0].name} has no weights for: {', '.join(fresh)}. "
            "Give the checkpoint of a trained detector of this kind."
        )
    for origin, names in origins.items():
        logger.info("From %s: %s.", origin, ", ".join(names))
    if fresh:
        logger.info("Starting fresh: %s.", ", ".join(fresh))


def _part_of(name: str) -> str:
    if is_resnet(name):
        return "backbone"
    if name.startswith(_PER_CLASS) or ".box_predictor." in name:
        return "class head"
    first, second, *_ = [*name.split("."), ""]
    if first == "network":
        return _DETR_PARTS.get(second, f"network.{second}")
    if first == "backbone":
        return "feature pyramid" if second.startswith(("fpn_", "top_block")) else "rest of backbone"
    return f"{first}.{second}" if first == "roi_heads" else _SIMCLR_PARTS.get(first, first)


def _fits(source: Weights | None, classes: Sequence[Category], slots: Slots) -> bool:
    """Whether a file has these tensors in their shapes, for the same classes in the same order."""
    if source is None or match_classes(classes, source.classes or []) != list(range(len(classes))):
        return False
    return all(source.tensors.get(name, torch.empty(0)).shape == s.shape for name, s in slots)


def _readers_of_other_channels(tensors: dict[str, Tensor], slots: Slots) -> list[str]:
    """Prefixes of layers that the file has for another backbone, and that can learn afresh."""
    resized = [
        name
        for name, slot in slots
        if slot.requires_grad and tensors.get(name, slot).shape[1:] != slot.shape[1:]
    ]
    return [prefix for prefix in _BACKBONE_READERS if any(n.startswith(prefix) for n in resized)]


def _surplus(tensors: dict[str, Tensor], part: str, slots: Slots) -> list[str]:
    """A deeper backbone or transformer has every tensor of a shallower one."""
    if part not in ("backbone", "transformer"):
        return []
    names = {name for name, _ in slots}
    stages = {name.partition(".")[0] for name in names}  # a model may end before res5
    return [
        f"{name} has no place in the model"
        for name in tensors
        if name not in names and name.partition(".")[0] in stages and _part_of(name) == part
    ]


@torch.no_grad()
def _copy(tensors: dict[str, Tensor], slots: Slots) -> list[str]:
    """Returns what did not fit."""
    misfits = []
    for name, slot in slots:
        if name not in tensors:
            misfits.append(f"{name} is missing")
        elif tensors[name].shape != slot.shape:
            misfits.append(f"{name} is {list(tensors[name].shape)}, not {list(slot.shape)}")
        else:
            slot.copy_(tensors[name])
    return misfits


def _fit_class_head(
    source: Weights, classes: Sequence[Category], slots: dict[str, Tensor], softmax: bool
) -> tuple[dict[str, Tensor], str]:
    tensors = source.tensors
    if REGION_HEAD in slots and REGION_HEAD not in tensors:  # zeros change nothing
        shape = len(tensors[CLASS_HEAD]) - 1, slots[REGION_HEAD].shape[1]
        tensors = tensors | {REGION_HEAD: torch.zeros(shape)}
    rows = match_classes(classes, source.classes or [])
    same_size = all(name in tensors and tensors[name].shape == slots[name].shape for name in slots)
    mostly_unknown = rows.count(None) > len(rows) / 2
    unnamed = source.classes is None or (source.classes_guessed and mostly_unknown)
    if unnamed and same_size:
        return tensors, " (by position, as the file names no classes)"
    if CLASS_HEAD not in slots:  # a stock detector's layers are taken whole or not at all
        same_classes = same_size and rows == list(range(len(rows)))
        return (tensors, "") if same_classes else ({}, " (new classes)")

    if softmax and rows.count(None) == len(rows):
        return {}, " (new classes)"  # at the paper's rates, a random head learns them sooner
    fitted = {}
    for name in slots:
        objects = tensors[name].float()[: len(tensors[CLASS_HEAD]) - 1]
        # A new class starts as the average object, so objects still stand out from the background.
        chosen = torch.stack([objects.mean(0) if row is None else objects[row] for row in rows])
        fitted[name] = torch.cat([chosen, tensors[name][len(objects) :]])  # and "no object"
    return fitted, f" ({len(rows) - rows.count(None)} of {len(rows)} classes known by name)"


def _log_dropped_classes(source: Weights, classes: Sequence[Category]) -> None:
    if not source.classes or source.classes_guessed:
        return
    kept_rows = set(match_classes(classes, source.classes))
    names = [
        category.name
        for row, category in enumerate(source.classes)
        if row not in kept_rows and category.name != "N/A"  # an unused id
    ]
    if not names:
        return
    summary = f"The data lacks {len(names)} classes of {source.name}, so the new model drops them"
    if source.description:
        logger.warning(
            "%s: %s. To keep them, add their dataset with another --data.",
            summary,
            ", ".join(names),
        )
    else:  # a published detector is a starting point, and has many
        logger.info("%s: %s", summary, list_names(names))


def _grow_queries(source: Weights, count: int) -> tuple[dict[str, Tensor], str]:
    trained = source.tensors[QUERIES].float()
    if count <= len(trained):
        return source.tensors, ""
    # Exact copies would predict the same box and could never be told apart.
    copies = trained[torch.arange(count - len(trained)) % len(trained)]
    copies = copies + 0.5 * trained.std() * torch.randn_like(copies)
    return {QUERIES: torch.cat([trained, copies])}, f" ({len(copies)} added)"
