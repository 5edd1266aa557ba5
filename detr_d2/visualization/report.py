"""`report.html`: one self-contained page about a run, or about several side by side."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from detr_d2.data.images import read_image, thumbnail_uri
from detr_d2.errors import UserError
from detr_d2.evaluation.run_files import RunFiles, optional_json
from detr_d2.evaluation.verdict import FEW_IMAGES, judge
from detr_d2.files import write_text
from detr_d2.overwrite_guard import check_outputs
from detr_d2.visualization.charts import MOST_CLASSES, confusion_chart, line_chart
from detr_d2.visualization.drawing import tint_masks

_CURVES = {
    "Loss": ("total_loss", "validation_loss"),
    "AP": ("bbox/AP", "bbox/AP50", "segm/AP"),
    "Panoptic quality": ("panoptic_seg/PQ",),
    "Learning rate": ("lr",),
    "Share of the teacher's variance explained": ("teacher_r2",),
    "View-matching accuracy": ("view_accuracy",),
    "Embedding spread (0 is collapse)": ("embedding_spread",),
}
_MARK_COLORS = {"found": (26, 152, 80), "missed": (31, 111, 235), "false alarm": (229, 23, 47)}
_SUSPECTS, _MOST_CURVES, _CONFUSED_PAIRS = 12, 10, 10
_PICTURE_SIDE = 640
_HEAD_BYTES = 65536
_SIGNATURES = (
    b'<meta name="generator" content="detr-d2 report">',
    # Reports up to 0.2.0 have no generator.
    b"color: #1c2128; background: #fff; max-width: 1280px; margin: 2em auto; padding: 0 1em;",
)


def is_report(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    return head.startswith(b"<!doctype html>") and any(mark in head for mark in _SIGNATURES)


def write_report(folders: Sequence[Path], output: Path | None = None) -> Path:
    output = output or folders[0] / ("report.html" if len(folders) == 1 else "comparison.html")
    check_outputs([output], is_report, "--output")
    paths = [folder.resolve() for folder in folders]
    root = os.path.commonpath([path.parent for path in paths])
    runs = [_describe(RunFiles.read(path), os.path.relpath(path, root)) for path in paths]
    curves = {}
    for title, names in _CURVES.items():
        series = {
            f"{run['name']}: {key}" if len(runs) > 1 else key: (list(points), list(points.values()))
            for run in runs
            for key in names
            if (points := run["history"].get(key))
        }
        if series:
            curves[title] = line_chart(title, series)
    columns = [
        (run["name"], kind, figures) for run in runs for kind, figures in run["results"].items()
    ]
    keys = list(dict.fromkeys(key for _, _, figures in columns for key in figures))
    rows = {key: [figures.get(key) for _, _, figures in columns] for key in keys}
    values = {
        "runs": runs,
        "curves": curves,
        "columns": columns,
        "overall": {
            key: row
            for key, row in rows.items()
            if not key.startswith("AP-") and any(value is not None for value in row)
        },
        "classes": _class_rows(rows, runs[0] if len(runs) == 1 else None),
        "most_classes": MOST_CLASSES,
        "few_images": FEW_IMAGES,
        "colors": _MARK_COLORS,
    }

    source = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    page = jinja2.Environment(autoescape=True).from_string(source)
    write_text(output, page.render(values))
    return output


def _describe(files: RunFiles, name: str) -> dict[str, Any]:
    folder, analysis = files.folder, files.analysis
    suspects = optional_json(folder / "suspected_labels.json") or []
    return vars(files) | {
        "name": name,
        "verdict": judge(files),
        "views": optional_json(folder / "inference/views.json").get("rows", []),
        "suspects": [_with_picture(row) for row in suspects[:_SUSPECTS]],
        "charts": _error_charts(analysis) if analysis else {},
        "confused": _most_confused(analysis),
        "worst": [_with_picture(image) for image in analysis.get("worst", [])],
    }


def _class_rows(rows: dict[str, list[Any]], run: dict[str, Any] | None) -> list[dict[str, Any]]:
    """The weakest first. The report of one `run` also counts each class's labels."""
    classes = {
        key[3:]: {"name": key[3:], "figures": row}
        for key, row in rows.items()
        if key.startswith("AP-")
    }
    if run and (training := run["setup"].get("training")):
        counts = training["images_by_class"], training["objects_by_class"]
        for name, *labels in zip(
            run["analysis"]["classes"], *counts, run["analysis"]["objects"], strict=True
        ):
            classes.get(name, {})["labels"] = labels

    def weakness(row: dict[str, Any]) -> float:
        return next((value for value in row["figures"] if value is not None), math.inf)

    return sorted(classes.values(), key=weakness)


def _error_charts(analysis: dict[str, Any]) -> dict[str, str]:
    charts = {}
    if rows := [row for row in analysis.get("by_threshold", []) if row["right"]]:
        thresholds, title = [row["threshold"] for row in rows], "Precision and recall by threshold"
        series = {
            name: (thresholds, [row["right"] / (row["right"] + row[errors]) for row in rows])
            for name, errors in (("precision", "wrong"), ("recall", "missed"))
        }
        charts[title] = line_chart(title, series, "threshold", analysis["threshold"])
    recalls = np.linspace(0, 1, 101).tolist()
    curves = zip(analysis["classes"], analysis["precision"], strict=True)
    scored = {name: curve for name, curve in curves if curve[0] >= 0}
    title = "Precision at IoU 0.5"
    if len(scored) > _MOST_CURVES:  # a class that is never found would draw a line along the axis
        found = sorted((pair for pair in scored.items() if any(pair[1])), key=lambda p: sum(p[1]))
        mean = np.mean(list(scored.values()), axis=0).tolist()
        scored = {"(all classes)": mean} | dict(found[: _MOST_CURVES // 2])
        title += ", with the weakest classes found"
    series = {name: (recalls, curve) for name, curve in scored.items()}
    charts[title] = line_chart(title, series, "recall")
    return charts | {"Confusions": confusion_chart(analysis["classes"], analysis["confusion"])}


def _most_confused(analysis: dict[str, Any]) -> list[tuple[str, str, int]]:
    """The labelled class, the predicted one, and how often."""
    names = analysis.get("classes", [])
    pairs = [
        (names[labelled], names[predicted], count)
        for labelled, predicted, count in analysis.get("confusion", [])
        if labelled != predicted and max(labelled, predicted) < len(names)
    ]
    return sorted(pairs, key=lambda pair: -pair[2])[:_CONFUSED_PAIRS]


def _with_picture(entry: dict[str, Any]) -> dict[str, Any]:
    picture, masked = "", [mark for mark in entry.get("marks", []) if "mask" in mark]
    with suppress(UserError):  # the dataset may have moved since the run
        rgb = read_image(entry["file_name"], shrink_to=0 if masked else _PICTURE_SIDE)
        if masked and rgb.shape[:2] == (entry["height"], entry["width"]):
            kinds = [list(_MARK_COLORS).index(mark["kind"]) for mark in masked]
            photo, colors = Image.fromarray(rgb), list(_MARK_COLORS.values())
            tint_masks(photo, [mark["mask"] for mark in masked], kinds, colors)
            rgb = np.asarray(photo)
        picture = thumbnail_uri(rgb, _PICTURE_SIDE)
    return entry | {"picture": picture, "name": Path(entry["file_name"]).name}
