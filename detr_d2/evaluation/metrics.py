"""AP and PQ in Detectron2's shape. hotcoco does the matching; its figures are pycocotools'."""

from collections import Counter
from typing import Any

import hotcoco
import numpy as np

Figures = dict[str, float]

_FOLDS = 20


def match_detections(
    truth: dict[str, Any], found: list[dict[str, Any]], kind: str, iou: float | None = None
) -> hotcoco.COCOeval:
    """`truth` is a COCO dataset, `found` its detections, and `kind` is bbox or segm.

    With `iou`, they are matched at that threshold alone.
    """
    matching = hotcoco.COCOeval(
        hotcoco.COCO(truth), hotcoco.COCO(truth | {"annotations": found}), kind
    )
    # COCO's limit of 100 detections would cap the AP of images with more objects than that.
    crowded = max(Counter(item["image_id"] for item in truth["annotations"]).values(), default=0)
    matching.params.max_dets = [100 if crowded <= 100 else 3 * crowded]
    if iou:
        matching.params.iou_thrs = [iou]
    matching.evaluate()
    matching.accumulate()
    return matching


def precision_table(matching: hotcoco.COCOeval) -> np.ndarray:
    """[IoU thresholds, recalls, classes, size ranges]; -1 where there is no object."""
    return np.asarray((matching.eval or {})["precision"])[..., -1]


def average_precision(matching: hotcoco.COCOeval, names: list[str]) -> Figures:
    table = precision_table(matching)
    parts = {"AP": table[..., 0], "AP50": table[0, ..., 0], "AP75": table[5, ..., 0]}
    parts |= {f"AP{size}": table[..., index] for index, size in enumerate("sml", 1)}
    parts |= {f"AP-{name}": table[:, :, index, 0] for index, name in enumerate(names)}
    figures = {
        key: 100 * float(values[values >= 0].mean()) if (values >= 0).any() else np.nan
        for key, values in parts.items()
    }
    return figures | {"AP_stderr": _standard_error(matching)}


def _standard_error(matching: hotcoco.COCOeval) -> float:
    """How far AP would differ on another sample of as many images, by the jackknife."""
    images = list(matching.params.img_ids)
    folds = min(len(images), _FOLDS)
    if folds < 2:
        return np.nan
    rest = {
        str(f): [image for n, image in enumerate(images) if n % folds != f] for f in range(folds)
    }
    slices = matching.slice_by(rest)
    values = [100 * ap for fold in rest if (ap := slices[fold]["AP"]) >= 0]
    return float(np.std(values) * np.sqrt(folds - 1)) if len(values) > 1 else np.nan


def panoptic_quality(truth: dict[str, Any], segments: list[dict[str, Any]]) -> Figures:
    """Both sides have one RLE annotation a segment; pixels in none are void."""
    found = hotcoco.COCO(truth | {"annotations": segments})
    quality = hotcoco.panoptic.PanopticEval(hotcoco.COCO(truth), found)
    quality.evaluate()
    results = quality.results()
    return {
        f"{measure.upper()}{suffix}": 100 * results[group][measure]
        if results[group]["n"]
        else np.nan
        for group, suffix in (("All", ""), ("Things", "_th"), ("Stuff", "_st"))
        for measure in ("pq", "sq", "rq")
    }


def headline(results: dict[str, Figures]) -> float:
    """The figure that decides which model is best."""
    if "panoptic_seg" in results:
        return results["panoptic_seg"]["PQ"]
    return results.get("segm", results["bbox"])["AP"]
