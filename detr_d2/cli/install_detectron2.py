"""Install Detectron2, without a compiler, unless this environment has it."""

from argparse import ArgumentParser, Namespace


def add_arguments(parser: ArgumentParser) -> None:
    """The command has none."""


def run(arguments: Namespace) -> None:
    from detr_d2.installation.detectron2_package import install_detectron2

    install_detectron2()
