"""Which images a run trains on, is scored on, and labels for itself."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import numpy as np
from detectron2.config import CfgNode

from detr_d2.checkpoint import format1
from detr_d2.checkpoint.description import seen_images
from detr_d2.checkpoint.weights import Weights
from detr_d2.data.datasets import register
from detr_d2.data.datasets.entries import (
    HOLDOUT,
    JOIN,
    find_splits,
    parts_of,
    unsplit,
    with_holdout,
)
from detr_d2.data.datasets.loading import Data, HoldoutRule, Records, load_data
from detr_d2.data.datasets.model_labels import REVIEW_ADVICE
from detr_d2.data.datasets.records import Task
from detr_d2.data.datasets.splits import fingerprints_of, hold_out
from detr_d2.data.fingerprints import union
from detr_d2.data.negatives import add_negatives
from detr_d2.data.unlabeled import Unlabeled, find_unlabeled, without_labelled
from detr_d2.errors import UserError, bullet_list

logger = logging.getLogger(__name__)

Splits = dict[str, list[str]]


def task_of(cfg: CfgNode) -> Task:
    return "panoptic" if cfg.MODEL.PANOPTIC_ON else "masks" if cfg.MODEL.MASK_ON else "boxes"


def seen_by(sources: Sequence[Weights]) -> np.ndarray:
    return union(*(seen_images(source.description) for source in sources))


def choose_splits(cfg: CfgNode, training: bool = True) -> Splits:
    """Names by split. DATASETS.SOURCES fills in those that the user does not give."""
    keys = {"train": "TRAIN", "val": "TEST"}
    splits = {split: list(cfg.DATASETS[key]) for split, key in keys.items()}
    chosen = {s: splits[s] for s, key in keys.items() if f"DATASETS.{key}" in cfg.USER_KEYS}
    if cfg.DATASETS.SOURCES:
        skip = () if training else ("train",)
        splits, notes = find_splits(cfg.DATASETS.SOURCES, task_of(cfg), chosen, skip=skip)
        for note in notes:
            logger.info("%s", note)
    elif training and splits["train"] and not splits["val"] and "val" not in chosen:
        splits["train"], splits["val"] = with_holdout(splits["train"])
    if training and not cfg.DATASETS.SOURCES:  # as in a run's config.yaml
        splits["test"] = list(cfg.DATASETS.RESERVED)
    if not splits.get("train" if training else "val"):
        raise UserError("There is no data. Give --data DIR.")
    if splits.get("test", []) not in ([], splits["val"]):
        logger.info("The test split is left alone. To evaluate on it: DATASETS.TEST test")
    else:
        splits.pop("test", None)
    if training:
        cfg.DATASETS.RESERVED = tuple(splits.get("test", ()))
    return splits


def load_for_training(
    cfg: CfgNode,
    splits: Splits,
    sources: Sequence[Weights],
    resumed: Weights | None,
    with_test_split: bool,
) -> Data:
    tests = splits["val"] + (splits.get("test", []) if with_test_split else [])
    rule = _holdout_rule(resumed) if resumed else hold_out
    seen = seen_by(sources)
    for source in sources:
        if source.data_digest and not resumed:
            seen = union(seen, _seen_in_format_1(cfg, source, splits["train"]))
    reserved = [] if with_test_split else splits.get("test", [])
    data = _load(cfg, splits["train"], tests, reserved, seen=seen, holdout_rule=rule)
    cfg.DATASETS.TEST = cfg.DATASETS.TEST[: sum(name in data.tests for name in splits["val"])]
    if splits["val"] and not cfg.DATASETS.TEST:
        has_prelabels = any(record.get("is_predicted") for record in data.train or ())
        has_prelabels |= any("prelabels" in reasons for reasons in data.left_out.values())
        logger.warning(
            "No image is left to validate on, so the run will have no score. %s",
            REVIEW_ADVICE
            if has_prelabels
            else "Label some photos that are unlike those trained on.",
        )
    return data


def load_for_evaluation(cfg: CfgNode, weights: Weights) -> Data:
    """A set without splits is taken whole, less the images that the model has seen."""
    splits = choose_splits(cfg, training=False)
    tests, seen = splits["val"], seen_by([weights])
    if cfg.DATASETS.SOURCES:
        tests = [JOIN.join(part.removesuffix(HOLDOUT) for part in parts_of(t)) for t in tests]
    if weights.data_digest:
        seen = _seen_in_format_1(cfg, weights, tests)
    elif not seen["has_detail"].all():
        seen = _add_details(cfg, seen, splits.get("train", []))
    data = _load(cfg, [], tests, splits.get("test", []), classes=weights.classes, seen=seen)
    if empty := [name for name in tests if name not in data.tests]:
        _refuse_prelabels(data, empty[0])
        raise UserError(
            f"{weights.name} was trained on every image of {empty[0]}, so a score there would "
            "flatter it. Evaluate on other images, or set TEST.SCORE_SEEN_IMAGES True."
        )
    return data


def load_unlabeled(cfg: CfgNode, data: Data, test_split: Sequence[str]) -> Unlabeled | None:
    if not cfg.DATASETS.UNLABELED or data.train is None:
        return None
    if not cfg.SOLVER.EMA_DECAY or cfg.MODEL.PANOPTIC_ON or cfg.MODEL.META_ARCHITECTURE != "Detr":
        raise UserError("--unlabeled is for DETR's boxes or masks, with SOLVER.EMA_DECAY 0.999.")
    reserved = _load_test_split(cfg, test_split, data)
    scored_sets = (*data.tests.values(), *reserved, data.negatives)
    scored = union(*(records.fingerprints for records in scored_sets if records))
    photos = find_unlabeled(cfg.DATASETS.UNLABELED)
    return without_labelled(photos, data.train.fingerprints, scored)


def register_photos(cfg: CfgNode, photos: Unlabeled) -> None:
    """Pretraining's images are its training set."""
    name = JOIN.join(cfg.DATASETS.UNLABELED) + "::unlabeled"
    cfg.DATASETS.TRAIN = (register.register(name, register.CheckedSet(photos.records, [], [])),)
    cfg.DATASETS.TEST = ()


def test_set(cfg: CfgNode, name: str) -> register.CheckedSet:
    """The set that was resolved under this name, or else one read now for the config's model."""

    def load() -> register.CheckedSet:
        entry, train = register.entry_of(name), cfg.DATASETS.TRAIN
        known = register.checked_set(train[0]) if train else None
        options = {"classes": known.classes, "seen": known.records.fingerprints} if known else {}
        data = _reader(cfg)([], [entry], **options)
        sets = register.checked_sets(data, [])
        if entry not in sets:
            _refuse_prelabels(data, name)
            raise UserError(f"Every image of {name} was trained on. Evaluate on other images.")
        return sets[entry]

    return register.checked_set(name, load)


def _reader(cfg: CfgNode) -> partial[Data]:
    return partial(
        load_data,
        task=task_of(cfg),
        keep=cfg.DATASETS.KEEP_CLASSES,
        rename=cfg.DATASETS.RENAME_CLASSES,
        score_seen=cfg.TEST.SCORE_SEEN_IMAGES,
    )


def _refuse_prelabels(data: Data, name: str) -> None:
    """For a test set that has no image left."""
    if prelabels := data.left_out[register.entry_of(name)].get("prelabels"):
        raise UserError(
            f"{name} has no image to score: {len(prelabels)} are unchanged pre-labels. "
            + REVIEW_ADVICE
        )


def _load_test_split(cfg: CfgNode, names: Sequence[str], data: Data) -> list[Records]:
    """All of its images, to keep them out of training."""
    entries = [register.entry_of(name) for name in names]
    read = partial(load_data, [], entries, "boxes", keep_prelabels=True)
    if cfg.DATASETS.KEEP_CLASSES:  # a photo with only other classes is a valid negative
        reserved = read(data.classes, cfg.DATASETS.KEEP_CLASSES, cfg.DATASETS.RENAME_CLASSES)
    else:
        reserved = read()
    return list(reserved.tests.values())


def _load(
    cfg: CfgNode, train: list[str], tests: list[str], reserved: list[str], **options: object
) -> Data:
    """Also registers the sets, and puts the names that they got into the config.

    `reserved` names the test split, where it is not among `tests`.
    """
    entries = {name: register.entry_of(name) for name in (*train, *tests)}
    train_entries = [entries[name] for name in train]
    options["reserved"] = [register.entry_of(name) for name in reserved]
    data = _reader(cfg)(train_entries, [entries[name] for name in tests], **options)
    labelled = data.train
    if cfg.DATASETS.NEGATIVES:
        if train and cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS:
            raise UserError("--negatives needs DATALOADER.FILTER_EMPTY_ANNOTATIONS False.")
        add_negatives(data, cfg.DATASETS.NEGATIVES, _load_test_split(cfg, reserved, data))
    sets = register.checked_sets(data, train_entries)
    cfg.DATASETS.TRAIN = ()
    if train:
        training = next(iter(sets.values()))
        cfg.DATASETS.TRAIN = (register.register(JOIN.join(train), training),)
        _log_set(JOIN.join(train), labelled, training.left_out)
    for name in tests:
        _log_set(name, data.tests.get(entries[name]), data.left_out[entries[name]])
    kept = [name for name in tests if entries[name] in data.tests]
    cfg.DATASETS.TEST = tuple(register.register(name, sets[entries[name]]) for name in kept)
    data.tests = {name: data.tests[entries[name]] for name in kept}
    for note in data.notes:
        logger.info("%s%s", note, "" if "\n" in note else ".")
    return data


def _log_set(name: str, records: Records | None, left_out: dict[str, list[str]]) -> None:
    counts = (len(records), len(records.labels)) if records else (0, 0)
    logger.info("%s: %d images, %d objects.", name, *counts)
    if seen := left_out.get("seen"):
        logger.info(
            "%d more are not scored, as they or near-copies of them were trained on:%s",
            *(len(seen), bullet_list(seen, 3)),
        )
    if prelabels := left_out.get("prelabels"):
        logger.info(
            "%d more are not scored, as they are unchanged pre-labels:%s",
            *(len(prelabels), bullet_list(prelabels, 3)),
        )
    if unreadable := left_out["unreadable"]:
        logger.warning(
            "%d missing or unreadable images are left out:%s",
            *(len(unreadable), bullet_list(unreadable, 100)),
        )


def _holdout_rule(resumed: Weights) -> HoldoutRule:
    """A resumed run holds out what it held out before."""
    state = resumed.training or {}
    if "held_out" not in state:
        had_holdout = any(name.endswith(HOLDOUT) for name in state["config"]["DATASETS.TEST"])
        return lambda records, _: format1.hold_out(records) & had_holdout
    held_out = np.array(state["held_out"], np.uint64)
    return lambda records, _: np.isin(fingerprints_of(records)["digest"], held_out)


def _add_details(cfg: CfgNode, seen: np.ndarray, train: list[str]) -> np.ndarray:
    """Completes the fingerprints that were stored without detail, from the files in `train`."""
    with suppress(UserError):  # evaluation does not depend on the training split
        wholes = [unsplit(part) for name in train for part in parts_of(register.entry_of(name))]
        if training := _reader(cfg)(wholes, []).train:
            images = training.fingerprints
            return union(images[np.isin(images["digest"], seen["digest"])], seen)
    return seen


def _seen_in_format_1(cfg: CfgNode, weights: Weights, names: list[str]) -> np.ndarray:
    """Those files know their training data only as a whole, by a digest of its labels."""
    with suppress(UserError):  # reading it for the run will say what is wrong
        wholes = [unsplit(part) for name in names for part in parts_of(register.entry_of(name))]
        whole = _reader(cfg)(wholes, [], classes=weights.classes)
        records = list(whole.train or ())
        is_held = format1.hold_out(records)
        for trained in (records, [records[index] for index in np.flatnonzero(~is_held)]):
            if format1.data_digest(Records(trained), whole.classes) == weights.data_digest:
                return fingerprints_of(trained)
    logger.info("%s does not list its training images, so none can be left out.", weights.name)
    return union()
