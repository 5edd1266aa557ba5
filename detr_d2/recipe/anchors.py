"""`detr-d2 anchors`: anchors for a dataset, as overrides ready to paste."""

import shlex

import numpy as np
from detectron2.config import CfgNode
from tabulate import tabulate

from detr_d2.data.datasets.loading import Records, load_data
from detr_d2.errors import UserError
from detr_d2.modeling.techniques.anchor_fitting import best_ious, refine_anchors
from detr_d2.recipe.datasets import choose_splits

MOST_SHAPES = 50_000  # a sample of this many settles the clusters


def suggest_anchors(cfg: CfgNode, clusters: int) -> None:
    kind, generator = cfg.MODEL.META_ARCHITECTURE, cfg.MODEL.ANCHOR_GENERATOR
    if kind not in ("GeneralizedRCNN", "RetinaNet"):
        raise UserError(
            f"{kind} has no anchors. Give a Faster R-CNN, Mask R-CNN or RetinaNet config."
        )
    if not 1 <= clusters <= 100:
        raise UserError("--clusters must be from 1 to 100.")
    selection = cfg.DATASETS.KEEP_CLASSES, cfg.DATASETS.RENAME_CLASSES
    records = load_data(choose_splits(cfg)["train"], (), "boxes", None, *selection).train
    assert records is not None
    shapes = _training_shapes(cfg, records)
    levels = len((cfg.MODEL.RETINANET if kind == "RetinaNet" else cfg.MODEL.RPN).IN_FEATURES)
    before = [
        [list(level) for level in values] * (levels if len(values) == 1 else 1)
        for values in (generator.SIZES, generator.ASPECT_RATIOS)
    ]
    after = refine_anchors(shapes, before[0], before[1], clusters)
    rows = []
    for name, (sizes, ratios) in (("default", before), ("refined", after)):
        ious = best_ious(shapes, sizes, ratios)
        rows.append([name, ious.mean(), (ious >= 0.5).mean(), (ious >= 0.7).mean()])
    print(
        tabulate(rows, ["anchors", "mean best IoU", "boxes >= 0.5", "boxes >= 0.7"], floatfmt=".3f")
    )
    sizes = [[round(size, 2) for size in level] for level in after[0]]
    keys = "MODEL.ANCHOR_GENERATOR.SIZES", "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS"
    print("\nAdd to the training command:")
    print(shlex.join([keys[0], str(sizes), keys[1], str(after[1])]))


def _training_shapes(cfg: CfgNode, records: Records) -> np.ndarray:
    """Each box at one of the scales that training draws."""
    rng = np.random.default_rng(0)
    images = np.repeat(records.image_sizes, records.counts, axis=0)
    short_sides = rng.choice(cfg.INPUT.MIN_SIZE_TRAIN, len(images))
    scales = np.minimum(short_sides / images.min(1), cfg.INPUT.MAX_SIZE_TRAIN / images.max(1))
    return rng.permutation(records.box_sizes * scales[:, None])[:MOST_SHAPES]
