"""A few findings about a detector, each from a measurement, and the command to run next."""

import math
import shlex
from collections.abc import Sequence
from itertools import chain, count
from pathlib import Path
from typing import Literal, NamedTuple

from detr_d2.evaluation.run_files import RunFiles

FEW_IMAGES = 10  # of a class, to train on
_NOTABLE_AP = 1.0
_LOSS_RISE, _LOSS_FALL = 1.05, 0.98
_STANDARD_ERRORS = 2  # of a difference between two scores; a smaller difference may be noise
_GOOD_AP50 = 90
_MANY_ALARMED = 0.1  # share of the empty scenes
_NAMED_CLASSES = 5
_HEADLINES = {"panoptic_seg/PQ": "PQ", "segm/AP": "mask AP", "bbox/AP": "AP"}

# In order of urgency. A model that goes on improving does so without anyone's work.
Cure = Literal["train longer", "label more", "add negatives"]
_CURES: tuple[Cure, ...] = ("train longer", "label more", "add negatives")


class Finding(NamedTuple):
    title: str
    text: str
    cure: Cure | None = None


class Verdict(NamedTuple):
    findings: list[Finding]
    advice: str
    command: str

    def __str__(self) -> str:
        lines = [f"- {finding.title}. {finding.text}" for finding in self.findings]
        return "\n".join([*lines, f"Next: {self.advice}", f"  {self.command}"])


def judge(run: RunFiles) -> Verdict | None:
    """None for a run that has no evaluation to go by."""
    if not (run.setup and run.analysis):
        return None
    checks = (_quality, _losses, _trend, _few_labels, _empty_scenes)
    findings = [finding for check in checks if (finding := check(run))]
    cures = {finding.cure for finding in findings}
    cure = next((cure for cure in _CURES if cure in cures), None)
    advice, words = _next_step(run, cure)
    return Verdict(findings, advice, shlex.join(["detr-d2", *map(str, words)]))


def _quality(run: RunFiles) -> Finding:
    analysis, boxes = run.analysis, run.results.get("bbox", {})
    right, objects = analysis["right"], sum(analysis["objects"])
    title = "Quality"
    if (ap := boxes.get("AP")) is not None:
        title = f"AP {ap:.1f}" + (f" ± {error:.1f}" if (error := boxes.get("AP_stderr")) else "")
    for key, name in _HEADLINES.items():
        kind, figure = key.split("/")
        if kind != "bbox" and (value := run.results.get(kind, {}).get(figure)) is not None:
            title += f", {name} {value:.1f}"
    text = (
        f"At its threshold of {analysis['threshold']:.2f} it finds {right} of {objects} objects in "
        f"{_counted(analysis['images'], 'image')}, with "
        f"{_counted(analysis['wrong'], 'wrong detection')}."
    )
    if analysis["has_enough"]:
        return Finding(title, text)
    return Finding(title, f"{text} These are too few to judge or calibrate by.", "label more")


def _losses(run: RunFiles) -> Finding | None:
    boxes, lost = run.results.get("bbox", {}), run.analysis["lost"]
    ap, ap50 = boxes.get("AP"), boxes.get("AP50")
    if not lost or ap is None or ap50 is None:
        return None
    if not run.analysis["right"]:
        return Finding("Nothing is found", "See that the labels are right, with detr-d2 check.")
    ranked = sorted(lost.items(), key=lambda pair: -pair[1])
    tightness = f"Boxes that are right but not tight make up the {ap50 - ap:.1f} from AP to AP50."
    if ranked[0][1] < _NOTABLE_AP:
        return Finding(f"AP50 is {ap50:.1f}", tightness)
    gains = ", ".join(f"{name} +{gain:.1f}" for name, gain in ranked if gain >= 0.05)
    return Finding(
        f"AP50 is lost mostly to {ranked[0][0]}",
        f"Mending one kind of error would add to its {ap50:.1f}: {gains}. {tightness}",
    )


def _trend(run: RunFiles) -> Finding | None:
    key = next((key for key in _HEADLINES if key in run.history), None)
    if key is None or "training" not in run.setup:
        return None
    name, scores = _HEADLINES[key], run.history[key]
    if len(scores) < 2:
        text = "One evaluation cannot tell whether it still improves; TEST.EVALUATIONS 4 would."
        return Finding("No trend", text, _labels_unless_good(run))
    *_, before, last = scores
    best = max(scores, key=scores.__getitem__)
    own_errors = run.history.get(f"{key}_stderr", {})
    errors = own_errors or run.history.get("bbox/AP_stderr", {})  # PQ has none of its own
    start, end = (_format_score(scores[step], own_errors.get(step)) for step in (before, last))
    text = (
        f"{name[0].upper()}{name[1:]} went from {start} at step {before} to {end} at step {last}."
    )
    losses = list(run.history.get("validation_loss", {}).values())
    has_losses = len(losses) > 1
    has_loss_fallen = has_losses and losses[-1] < min(losses[:-1])

    gain, deficit = scores[last] - scores[before], scores[best] - scores[last]
    noise = _STANDARD_ERRORS * math.hypot(errors.get(before, 0), errors.get(last, 0))
    if best == last and gain >= _NOTABLE_AP and (gain >= noise or has_loss_fallen):
        return Finding("Still improving", text, "train longer")
    has_loss_risen = has_losses and losses[-1] > _LOSS_RISE * min(losses)
    if has_loss_risen:
        text += f" The validation loss rose from {min(losses):.2f} to {losses[-1]:.2f}."
    if has_fallen := deficit >= _NOTABLE_AP:
        text += f" Its best was {scores[best]:.1f}, at step {best}."
    if has_loss_risen and has_fallen:
        return Finding("Overfitting", text, "label more")

    # Where the scores cannot rule out a notable gain, only the validation loss can tell.
    if noise - deficit > _NOTABLE_AP:
        text += " These scores are too noisy to show a trend."
        if has_loss_fallen and losses[-1] < _LOSS_FALL * losses[-2]:
            text += f" The validation loss fell from {losses[-2]:.2f} to {losses[-1]:.2f}."
            return Finding("Validation loss still falling", text, "train longer")
        if has_loss_fallen or not has_losses or gain >= _NOTABLE_AP:
            return Finding("No clear trend", text, _labels_unless_good(run))
        if not has_loss_risen:
            text += " The validation loss has stopped falling."
    return Finding("No longer improving", text, _labels_unless_good(run))


def _format_score(score: float, standard_error: float | None) -> str:
    return f"{score:.1f} ± {standard_error:.1f}" if standard_error else f"{score:.1f}"


def _labels_unless_good(run: RunFiles) -> Cure | None:
    return "label more" if (run.results.get("bbox", {}).get("AP50") or 0) < _GOOD_AP50 else None


def _few_labels(run: RunFiles) -> Finding | None:
    if "training" not in run.setup:
        return None
    names, images = run.analysis["classes"], run.setup["training"]["images_by_class"]
    rare = sorted((n, name) for n, name in zip(images, names, strict=True) if n < FEW_IMAGES)
    untested = [name for name, n in zip(names, run.analysis["objects"], strict=True) if not n]
    sentences = []
    if rare:
        listed = _some([f"{name} ({n})" for n, name in rare])
        sentences.append(f"In fewer than {FEW_IMAGES} training images: {listed}.")
    if untested and "panoptic_seg" not in run.results:  # the analysis does not count stuff
        sentences.append(f"Never validated: {_some(untested)}.")
    return Finding("Too few labels", " ".join(sentences), "label more") if sentences else None


def _empty_scenes(run: RunFiles) -> Finding:
    scenes = run.analysis["empty_scenes"]
    images, alarmed = scenes["images"], scenes["with_false_alarms"]
    if not images:
        text = "Every image here holds an object, so its false alarms on others are unknown."
        return Finding("Never tested on empty scenes", text, "add negatives")
    text = f"It fires on {alarmed} of {_counted(images, 'image')} without objects"
    text += f", {_counted(scenes['false_alarms'], 'time')} in all." if alarmed else "."
    if alarmed > _MANY_ALARMED * images:
        return Finding("False alarms on empty scenes", text, "add negatives")
    return Finding("Quiet on empty scenes", text)


def _next_step(run: RunFiles, cure: Cure | None) -> tuple[str, list[object]]:
    """Words in capitals stand for the user's own folders."""
    setup, folder = run.setup, Path(run.setup["folder"])
    same_run = ["train", "--config-file", folder / "config.yaml"]
    if cure == "train longer":
        steps = setup["training"]["steps"]
        if max(run.history["iteration"]) < steps:
            return "let the run finish.", [*same_run, "--resume"]
        return "train twice as long.", [*same_run, "--resume", "SOLVER.MAX_ITER", 2 * steps]
    if cure == "label more":
        select = ["select", "--input", "PHOTOS", "--count", 40, "--weights", setup["weights"]]
        output = _unused(folder, "to-label")
        advice = "label the photos that it would learn most from, and add them with --data."
        return advice, [*select, *_repeated("--data", setup["datasets"]), "--output", output]
    negatives = _repeated("--negatives", [*setup["negatives"], "EMPTY_SCENES"])
    output = _unused(folder, "negatives")
    if cure == "add negatives" and "training" in setup:
        advice = "train with 30 or more photos of its surroundings that hold none of the classes."
        return advice, [*same_run, *negatives, "OUTPUT_DIR", output]
    if cure == "add negatives" and not run.analysis["empty_scenes"]["images"]:
        evaluate = ["train", "--eval-only", *_repeated("--data", setup["sources"]), *negatives]
        keys = setup["overrides"] | {"MODEL.WEIGHTS": setup["weights"], "OUTPUT_DIR": output}
        as_flags = ("DATASETS.SOURCES", "DATASETS.NEGATIVES")
        pairs = [pair for pair in keys.items() if pair[0] not in as_flags]
        advice = "count its false alarms in photos that hold none of the classes."
        return advice, [*evaluate, *chain(*pairs)]
    predict = ["predict", "--weights", setup["weights"], "--input", "PHOTOS", "--output", "found"]
    return "try it on new photos.", predict


def _repeated(flag: str, values: Sequence[str]) -> list[str]:
    return [word for value in values for word in (flag, value)]


def _unused(folder: Path, purpose: str) -> Path:
    """Beside the folder or, for one like `.` that has no name, inside it."""
    has_name = folder.name not in ("", "..")
    path = folder.with_name(f"{folder.name}-{purpose}") if has_name else folder / purpose
    paths = (path.with_name(f"{path.name}-{n}") if n > 1 else path for n in count(1))
    return next(path for path in paths if not path.exists())


def _some(names: Sequence[str]) -> str:
    more = len(names) - _NAMED_CLASSES
    return ", ".join(names[:_NAMED_CLASSES]) + (f" and {more} more" if more > 0 else "")


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
