"""Generate a small dataset, run both stages on it, and draw the detections."""

from argparse import ArgumentParser, Namespace
from pathlib import Path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--output", type=Path, default=Path("output/demo"), metavar="DIR")


def run(arguments: Namespace) -> None:
    from detr_d2.demo import run_demo

    run_demo(arguments.output)
