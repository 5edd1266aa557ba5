"""Fit an anchor-based model's anchors to a dataset."""

from argparse import ArgumentParser, Namespace

from detr_d2.cli.arguments import config_arguments, config_of, data_argument


def add_arguments(parser: ArgumentParser) -> None:
    data_argument(parser)
    parser.add_argument("--clusters", type=int, default=6, help="box shapes to find (default: 6)")
    config_arguments(parser, "COCO-Detection/faster_rcnn_R_50_FPN_1x")


def run(arguments: Namespace) -> None:
    from detr_d2.recipe.anchors import suggest_anchors

    suggest_anchors(
        config_of(arguments, data=[arguments.data, *arguments.more_data]), arguments.clusters
    )
