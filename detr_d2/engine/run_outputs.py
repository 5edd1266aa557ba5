"""The files that training and evaluation replace in OUTPUT_DIR, and how each is recognised."""

import json
import re
import zipfile
from pathlib import Path

from detr_d2.checkpoint.description import KEY
from detr_d2.evaluation.run_files import optional_json
from detr_d2.evaluation.setup_file import RESULTS_DIGEST_KEY
from detr_d2.files import compute_digest, read_json
from detr_d2.overwrite_guard import OutputPredicate, check_outputs, is_own_output
from detr_d2.visualization.report import is_report

_OPTION = "OUTPUT_DIR"
_EVALUATION_PATH = re.compile(r"results\.json|inference(_\d+)?/.+")
# The files that identify an `inference` directory, with keys that every release has written.
_INFERENCE_KEYS = {
    "analysis.json": {"classes", "threshold", "confusion"},
    "setup.json": {"weights", "folder", "settings"},
    "views.json": {"rows"},
}


def check_training_outputs(directory: Path, has_checkpoints: bool) -> None:
    predicates: dict[str, OutputPredicate] = {
        "config.yaml": _is_config_dump,
        "metrics.json": _is_metrics_log,
        "suspected_labels.json": _is_loss_ranking,
        "last_checkpoint": _is_checkpoint_name,
        "report.html": is_report,
    }
    for name, predicate in predicates.items():
        check_outputs([directory / name], predicate, _OPTION)
    check_evaluation_outputs(directory, has_checkpoints)
    # A checkpoint precedes every evaluation, and an interrupted one leaves `latest` incomplete.
    if not has_checkpoints:
        latest = directory / "latest"
        check_evaluation_outputs(latest)
        # All of its files are copied over those of `directory`.
        other_paths = [
            path
            for path in latest.rglob("*")
            if path.is_file()
            and not _EVALUATION_PATH.fullmatch(path.relative_to(latest).as_posix())
        ]
        check_outputs(other_paths, lambda _: False, _OPTION)


def check_evaluation_outputs(directory: Path, has_checkpoints: bool = False) -> None:
    check_outputs([directory / "results.json"], _is_results, _OPTION)
    for inference_directory in [directory / "inference", *directory.glob("inference_[0-9]*/")]:
        check_inference_outputs(inference_directory, has_checkpoints)


def check_inference_outputs(directory: Path, has_checkpoints: bool = False) -> None:
    """Other tools write COCO predictions too, so those count only beside our files or models."""
    identifying_paths = [directory / name for name in _INFERENCE_KEYS]
    check_outputs(identifying_paths, _has_inference_keys, _OPTION)
    is_own_directory = has_checkpoints or any(
        is_own_output(path, _has_inference_keys) for path in identifying_paths
    )
    prediction_paths = [
        directory / "coco_instances_results.json",
        directory / "panoptic_predictions.json",
        *directory.glob("panoptic_predictions/*.png"),
    ]
    check_outputs(prediction_paths, lambda path: is_own_directory and _is_prediction(path), _OPTION)


def check_model_outputs(directory: Path, is_pretraining: bool) -> None:
    """For a resumed run. Any other is refused if the directory has a model at all."""
    names = ["backbone"] if is_pretraining else ["model_best", "model_final"]
    paths = [directory / f"{name}.pth" for name in (*names, "model_loss_rise")]
    check_outputs(paths, _is_own_checkpoint, _OPTION)


def _is_config_dump(path: Path) -> bool:
    """A whole config, as training or Detectron2's `default_setup` dumps it, not a user's YAML."""
    keys = re.findall(r"^(\w+):", path.read_text(encoding="utf-8"), re.MULTILINE)
    return {"CUDNN_BENCHMARK", "GLOBAL", "VIS_PERIOD"} <= set(keys)


def _is_metrics_log(path: Path) -> bool:
    with path.open("rb") as file:
        first_line = file.readline()
    return not first_line or isinstance(json.loads(first_line)["iteration"], int)


def _is_loss_ranking(path: Path) -> bool:
    rows = read_json(path)
    return isinstance(rows, list) and all({"excess", "spikes"} <= row.keys() for row in rows)


def _is_checkpoint_name(path: Path) -> bool:
    return re.fullmatch(r"model_\w+\.pth", path.read_text(encoding="utf-8").strip()) is not None


def _is_results(path: Path) -> bool:
    """A user's evaluator may return anything, so its results are recognised by their digest."""
    setup = optional_json(path.parent / "inference" / "setup.json")
    if setup.get(RESULTS_DIGEST_KEY) == compute_digest(path):
        return True
    results = read_json(path)
    by_test_set = [results] if "bbox" in results else list(results.values())
    return bool(by_test_set) and all({"AP", "AP50"} <= one["bbox"].keys() for one in by_test_set)


def _has_inference_keys(path: Path) -> bool:
    return _INFERENCE_KEYS[path.name] <= read_json(path).keys()


def _is_prediction(path: Path) -> bool:
    """COCO predictions, unlike labels, are a list or have only `annotations`."""
    if path.suffix == ".png":
        return True
    with path.open("rb") as file:  # it may be too large to parse
        return file.read(32).startswith((b"[", b'{"annotations": ['))


def _is_own_checkpoint(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        pickle_name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
        return KEY.encode() in archive.read(pickle_name)
