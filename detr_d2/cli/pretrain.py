"""Pretrain a backbone with SimCLR on unlabeled images."""

from argparse import ArgumentParser, Namespace

from detr_d2.cli.arguments import launch_job, run_arguments


def add_arguments(parser: ArgumentParser) -> None:
    text = "a folder of images, searched recursively; may be repeated"
    parser.add_argument("--images", action="append", default=[], metavar="DIR", help=text)
    run_arguments(parser, "simclr_r50_distill")


def run(arguments: Namespace) -> None:
    from detr_d2.api import pretrain

    launch_job(pretrain, arguments, unlabeled=arguments.images)
