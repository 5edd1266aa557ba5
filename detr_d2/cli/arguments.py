"""Arguments that the commands which take a config share."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

FINETUNE = "detr_r50_finetune"


def config_arguments(parser: ArgumentParser, default: str) -> None:
    text = "a YAML file, or the name of a shipped or stock config (default: %(default)s)"
    parser.add_argument("--config-file", default=default, metavar="FILE", help=text)
    parser.add_argument("overrides", nargs="*", metavar="KEY VALUE", help="config overrides")


def run_arguments(parser: ArgumentParser, default_config: str) -> None:
    config_arguments(parser, default_config)
    add = parser.add_argument
    add("--resume", action="store_true", help="go on from the last checkpoint in OUTPUT_DIR")
    add("--num-gpus", type=int, default=1, help="processes on each machine, on a CPU too")
    add("--num-machines", type=int, default=1)
    add("--machine-rank", type=int, default=0, help="this machine's number, from 0")
    add("--dist-url", default="auto", help="tcp://HOST:PORT of machine 0")


def data_argument(parser: ArgumentParser) -> None:
    parser.add_argument("data", metavar="DIR", help="a dataset, as --data takes it")
    text = "another dataset to join; may be repeated"
    parser.add_argument(
        "--data", dest="more_data", action="append", default=[], metavar="DIR", help=text
    )


def config_of(arguments: Namespace, **paths: Any) -> Any:
    from detr_d2.api import make_config
    from detr_d2.config.loading import pair_up

    return make_config(arguments.config_file, pair_up(arguments.overrides), **paths)


def launch_job(job: Callable[..., object], arguments: Namespace, **paths: Any) -> None:
    """Runs `job(config=cfg, resume=...)` on every rank."""
    from detr_d2.device import choose_device
    from detr_d2.engine.launch import Cluster, launch

    cfg = config_of(arguments, **paths)
    cluster = Cluster(
        arguments.num_gpus, arguments.num_machines, arguments.machine_rank, arguments.dist_url
    )
    launch(partial(_logged, job, cfg, arguments.resume), cluster, choose_device(cfg.MODEL.DEVICE))


def _logged(job: Callable[..., object], cfg: Any, resume: bool) -> None:
    from detr_d2.logs import logging_to_console

    with logging_to_console():
        job(config=cfg, resume=resume)
