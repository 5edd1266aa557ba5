"""`detr-d2 check`: the validation that training runs, and a description of the dataset."""

import math
from pathlib import Path

import numpy as np
from detectron2.config import CfgNode
from tabulate import tabulate

from detr_d2.data.build import TrainLoader
from detr_d2.data.dataset_mapper import DetrDatasetMapper, unaugmented_sample
from detr_d2.data.datasets.loading import Data, Records
from detr_d2.data.samplers import SampleIndex
from detr_d2.data.tile_grid import uses_tiles
from detr_d2.data.tile_records import labelled_tiles
from detr_d2.engine.timing import estimate_seconds
from detr_d2.errors import UserError
from detr_d2.logs import logging_to_console
from detr_d2.overwrite_guard import check_outputs
from detr_d2.recipe.resolve import resolve
from detr_d2.recipe.small_objects import describe_tiles
from detr_d2.visualization.drawing import contact_sheet, draw_objects, is_drawing, save_picture
from detr_d2.visualization.fonts import drawable_name

SHEET_IMAGES = 16


def check_dataset(cfg: CfgNode, sheet: Path | None, augmented: bool) -> None:
    if augmented and not sheet:
        raise UserError("--augmented applies to the sheet. Add --sheet FILE.jpg.")
    if sheet and sheet.suffix.lower() not in (".jpg", ".jpeg", ".png"):
        raise UserError(f"--sheet takes the name of a .jpg or .png file, not {sheet}.")
    if sheet:
        check_outputs([sheet], is_drawing, "--sheet")
    with logging_to_console(timestamps=False):
        resolved = resolve(cfg, "check")
    cfg, data = resolved.cfg, resolved.data
    assert data.train is not None
    splits, validated = {"train": data.train}, len(cfg.DATASETS.TEST)
    for number, records in enumerate(data.tests.values()):
        name = "test" if number >= validated else f"val {number + 1}" if number else "val"
        splits[name] = records
    if sheet:  # a drawing of ours is an input once it has been labelled
        images = (r["file_name"] for split in splits.values() for r in split if r["annotations"])
        check_outputs([sheet], is_drawing, "--sheet", images)
    print(f"\n{_split_table(splits)}\n\n{_class_table(data, splits)}\n")
    if sheet:
        _save_sheet(cfg, data, data.train, sheet, augmented)
        print(f"Samples are in {sheet}.")
    plan = f"{cfg.SOLVER.MAX_ITER} steps at {cfg.INPUT.MIN_SIZE_TEST} px"
    if uses_tiles(cfg):
        plan += f" on {describe_tiles(cfg)}"
    if seconds := estimate_seconds(cfg, data):
        plan += f", which take roughly {_duration(seconds)} here"
    print(f"Ready to train: {plan}.")


def _duration(seconds: float) -> str:
    return f"{seconds / 3600:.1f} hours" if seconds > 5400 else f"{math.ceil(seconds / 60)} min"


def _split_table(splits: dict[str, Records]) -> str:
    rows = []
    for name, records in splits.items():
        sizes = np.histogram(np.sqrt(records.box_sizes.prod(1)), [0, 32, 96, np.inf])[0]
        counts = records.counts
        rows.append(
            [
                name,
                len(records),
                (counts == 0).sum(),
                counts.sum(),
                counts.mean(),
                counts.max(),
                *sizes,
            ]
        )
    headers = ["split", "images", "empty", "objects", "an image", "most", "<32 px", "32-96", ">96"]
    return tabulate(rows, headers, floatfmt=".1f")


def _class_table(data: Data, splits: dict[str, Records]) -> str:
    counts = [
        np.bincount(records.labels, minlength=len(data.classes)) for records in splits.values()
    ]
    rows = [[c.name, c.id, *(column[i] for column in counts)] for i, c in enumerate(data.classes)]
    return tabulate(rows, ["class", "id", *splits], disable_numparse=[0, 1])


def _save_sheet(cfg: CfgNode, data: Data, records: Records, path: Path, augmented: bool) -> None:
    pictures, loader = [], TrainLoader(cfg, records, data.classes, DetrDatasetMapper(cfg))
    if uses_tiles(cfg) and not augmented:  # the objects would be specks in whole photos
        records = Records([tile for tile in labelled_tiles(cfg, records) if tile["annotations"]])
    for index in np.random.default_rng(0).permutation(len(records))[:SHEET_IMAGES].tolist():
        if augmented:
            sample = loader.sample(SampleIndex(index, 0, index, index))
        else:
            sample = unaugmented_sample(cfg, records[index])
        image, objects = sample["image"].permute(1, 2, 0), sample["instances"]
        labels = objects.gt_classes.tolist()
        pictures.append(
            draw_objects(
                (image if cfg.INPUT.FORMAT == "RGB" else image.flip(2)).numpy(),
                objects.gt_boxes.tensor.tolist(),
                labels,
                [drawable_name(data.classes[k].name, data.classes[k].id) for k in labels],
                objects.gt_masks.tensor.numpy() if objects.has("gt_masks") else (),
            )
        )
    save_picture(contact_sheet(pictures), path)
