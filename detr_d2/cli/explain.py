"""Draw what the encoder and the decoder attend to."""

from argparse import ArgumentParser, Namespace

from detr_d2.cli.predict import make_predictor, model_arguments


def add_arguments(parser: ArgumentParser) -> None:
    model_arguments(parser, "image files, folders or globs")
    text = "a pixel for the encoder's picture; may be repeated (default: one on each detection)"
    parser.add_argument(
        "--point", type=int, nargs=2, action="append", metavar=("X", "Y"), help=text
    )


def run(arguments: Namespace) -> None:
    from detr_d2.inference.explain import explain_files
    from detr_d2.logs import logging_to_console

    predictor = make_predictor(arguments)
    with logging_to_console():
        explain_files(predictor, arguments.input, arguments.output, arguments.point)
