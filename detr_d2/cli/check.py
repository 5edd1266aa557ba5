"""Validate a dataset and describe it."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from detr_d2.cli.arguments import FINETUNE, config_arguments, config_of, data_argument


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    data_argument(parser)
    add("--sheet", type=Path, metavar="FILE.jpg", help="save a sheet of labelled samples")
    add("--augmented", action="store_true", help="show the samples as training sees them")
    config_arguments(parser, FINETUNE)


def run(arguments: Namespace) -> None:
    from detr_d2.dataset_check import check_dataset

    check_dataset(
        config_of(arguments, data=[arguments.data, *arguments.more_data]),
        arguments.sheet,
        arguments.augmented,
    )
