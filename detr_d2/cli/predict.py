"""Detect objects in images or videos."""

import signal
import sys
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


def model_arguments(parser: ArgumentParser, inputs: str, needs_weights: bool = True) -> None:
    add = parser.add_argument
    add("--weights", required=needs_weights, help="a checkpoint, or hf://owner/model")
    add("--input", required=True, nargs="+", help=inputs)
    add("--output", required=True, type=Path, metavar="DIR")
    add("--threshold", type=float, help="lowest score (default: the best F1 on validation)")
    add("--size", type=int, help="short side that images are resized to (default: as trained)")
    add("--device", default="auto", help="auto, cpu or cuda")


def make_predictor(arguments: Namespace, **options: Any) -> Any:
    from detr_d2.inference.predictor import Predictor

    shared = {name: getattr(arguments, name) for name in ("threshold", "size", "device")}
    return Predictor(arguments.weights, **shared, **options)


def detection_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--tile", type=int, metavar="PIXELS", help="look at tiles of this side; 0 is none")
    add("--precision", choices=["fp32", "auto", "bf16", "fp16"], help="default: as validated")
    add("--center-nms", action="store_true", help="suppress boxes that share a centre")
    text = "drop duplicate boxes (default: on, but for published weights and format 1)"
    add("--one-per-object", action=BooleanOptionalAction, help=text)
    add("--raw-scores", action="store_true", help="scores as the model gives them, uncalibrated")
    text = "do not doubt boxes that are unlike every labelled object"
    add("--no-novelty-filter", dest="novelty_filter", action="store_false", help=text)


def make_detector(arguments: Namespace) -> Any:
    """With the options of `detection_arguments` too."""
    names = "tile", "precision", "center_nms", "one_per_object", "novelty_filter"
    options = {name: getattr(arguments, name) for name in names}
    return make_predictor(arguments, calibrated=not arguments.raw_scores, **options)


def add_arguments(parser: ArgumentParser) -> None:
    model_arguments(parser, "files, folders, globs or videos")
    detection_arguments(parser)
    add = parser.add_argument
    add("--format", help="write a dataset instead: coco, yolo, labelme or labelstudio")
    add("--no-draw", action="store_true", help="write predictions.json alone")
    add("--resume", action="store_true", help="go on from where a run into --output stopped")


def run(arguments: Namespace) -> None:
    from detr_d2.inference.files import predict_files
    from detr_d2.labelling.prelabels import predict_dataset
    from detr_d2.logs import logging_to_console

    predictor = make_detector(arguments)
    inputs, output, resume = arguments.input, arguments.output, arguments.resume
    with logging_to_console(), _exiting_on_signals():
        if arguments.format is None:
            predict_files(predictor, inputs, output, not arguments.no_draw, resume)
        else:
            predict_dataset(predictor, arguments.weights, inputs, output, arguments.format, resume)


@contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """Unwind as after Ctrl-C, so that files are closed and the user hears of --resume."""
    numbers = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]
    fatal = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
