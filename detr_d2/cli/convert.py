"""Write a dataset in another tool's format, as training sees it."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from detr_d2.cli.arguments import FINETUNE, config_arguments, config_of, data_argument
from detr_d2.errors import UserError

_SAM = "hf://facebook/sam-vit-base"


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    data_argument(parser)
    add("--output", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    add("--format", default="coco", help="coco (the default), yolo, labelme or labelstudio")
    add("--masks-from-boxes", action="store_true", help="have SAM outline the object in each box")
    add("--sam", metavar="WEIGHTS", help=f"a folder or name for that (default: {_SAM})")
    config_arguments(parser, FINETUNE)


def run(arguments: Namespace) -> None:
    from detr_d2.data.datasets.entries import find_splits
    from detr_d2.data.datasets.loading import load_data
    from detr_d2.data.datasets.model_labels import Origin
    from detr_d2.data.datasets.writing import check_output, write_dataset

    if arguments.sam and not arguments.masks_from_boxes:
        raise UserError("--sam is the model of --masks-from-boxes. Add that, or leave it out.")
    check_output(arguments.output, arguments.format)
    cfg = config_of(arguments)
    named = {"train": cfg.DATASETS.TRAIN, "val": cfg.DATASETS.TEST}
    chosen = {split: list(entries) for split, entries in named.items() if entries}
    sources = [arguments.data, *arguments.more_data]
    splits, notes = find_splits(sources, "any", chosen, hold_out=False)
    train = splits.pop("train")
    tests = [entry for entries in splits.values() for entry in entries]
    keep, rename = cfg.DATASETS.KEEP_CLASSES, cfg.DATASETS.RENAME_CLASSES
    data = load_data(
        train, tests, "any", keep=keep, rename=rename, score_seen=True, keep_prelabels=True
    )
    notes += [f"left out {line}" for why in data.left_out.values() for line in why["unreadable"]]

    records = {"train": list(data.train or ())}
    for split, entries in splits.items():
        if found := [record for entry in entries for record in data.tests.get(entry, ())]:
            records[split] = found
    has_prelabels = any(r.get("is_predicted") for split in records.values() for r in split)
    by_models = [one for one in data.origins if has_prelabels or not one.awaits_correction]
    if arguments.masks_from_boxes:
        made = _add_masks(records, arguments.sam or _SAM, cfg.MODEL.DEVICE, arguments.output)
        by_models += [Origin(text, awaits_correction=False) for text in made]
        notes += made or ["every object has a mask already"]
    description = "; ".join(one.description for one in by_models)
    awaits_correction = all(one.awaits_correction for one in by_models)
    origin = Origin(description, awaits_correction) if by_models else None
    notes += data.notes
    notes += write_dataset(arguments.output, arguments.format, data.classes, records, origin)
    for note in notes:
        print(f"Note: {note}")
    counts = ", ".join(f"{len(images)} {split}" for split, images in records.items())
    print(f"Wrote {counts} images of {len(data.classes)} classes to {arguments.output}")


def _add_masks(splits: dict[str, list[Any]], weights: str, device: str, output: Path) -> list[str]:
    from detr_d2.labelling.masks_from_boxes import add_masks
    from detr_d2.logs import logging_to_console

    with logging_to_console():
        count = add_masks([r for split in splits.values() for r in split], weights, device, output)
    return [f"{count} masks were made from their boxes by {weights}"] if count else []
