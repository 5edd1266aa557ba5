"""Train or evaluate a detector."""

from argparse import ArgumentParser, Namespace
from typing import Any

from detr_d2.cli.arguments import FINETUNE, launch_job, run_arguments


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    text = "a labelled dataset in any supported format; may be repeated"
    add("--data", action="append", default=[], metavar="DIR", help=text)
    add("--unlabeled", action="append", default=[], metavar="DIR", help="images for self-training")
    text = "photos that hold none of the classes, against false alarms; may be repeated"
    add("--negatives", action="append", default=[], metavar="DIR", help=text)
    add("--eval-only", action="store_true", help="evaluate MODEL.WEIGHTS and train nothing")
    run_arguments(parser, FINETUNE)


def run(arguments: Namespace) -> None:
    from detr_d2.api import train

    job: Any = _evaluate if arguments.eval_only else train
    paths = {name: getattr(arguments, name) for name in ("data", "unlabeled", "negatives")}
    launch_job(job, arguments, **paths)


def _evaluate(config: Any, resume: bool) -> None:
    from detr_d2.checkpoint.weights import read_weights
    from detr_d2.engine.run_folder import RunFolder
    from detr_d2.engine.trainer import DetrTrainer

    checkpoints = RunFolder(config.OUTPUT_DIR).checkpoints() if resume else []
    DetrTrainer.evaluate(config, read_weights(str(checkpoints[-1])) if checkpoints else None)
