"""Write report.html for a run, or compare several."""

from argparse import ArgumentParser, Namespace
from pathlib import Path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN_DIR")
    parser.add_argument("--output", type=Path, metavar="FILE", help="default: in the first RUN_DIR")


def run(arguments: Namespace) -> None:
    from detr_d2.visualization.report import write_report

    print(write_report(arguments.runs, arguments.output))
