"""Choose the photos most worth labelling, and pre-label them with a model."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from detr_d2.cli.predict import detection_arguments, make_detector, model_arguments
from detr_d2.errors import UserError

TEACHER = "hf://facebook/dinov2-small"


def add_arguments(parser: ArgumentParser) -> None:
    model_arguments(parser, "photos: files, folders or globs", needs_weights=False)
    add = parser.add_argument
    add("--count", type=int, default=40, help="how many photos (default: %(default)s)")
    text = "a dataset or an earlier round, whose photos are skipped; may be repeated"
    add("--data", type=Path, action="append", default=[], metavar="DIR", help=text)
    add("--format", default="coco", help="of the pre-labels: coco, yolo, labelme or labelstudio")
    add("--teacher", default=TEACHER, metavar="WEIGHTS", help="a DINOv2 (default: %(default)s)")
    add("--seed", type=int, default=0, help="draws the photos to look at, if they are too many")
    detection_arguments(parser)


def run(arguments: Namespace) -> None:
    from detr_d2.data.datasets.records import printable
    from detr_d2.data.datasets.writing import check_output
    from detr_d2.labelling import selection
    from detr_d2.labelling.photo_features import open_teacher
    from detr_d2.labelling.selection_sheet import SHEET
    from detr_d2.logs import logging_to_console

    output, count = arguments.output, arguments.count
    if not 1 <= count <= selection.MOST_CANDIDATES:
        raise UserError(f"--count must be from 1 to {selection.MOST_CANDIDATES}, not {count}.")
    if arguments.seed < 0:
        raise UserError("--seed must be 0 or more.")
    check_output(output, arguments.format)
    with logging_to_console():
        labelled = selection.read_labelled(arguments.data)
        candidates = selection.find_candidates(arguments.input, labelled, arguments.seed)
        predictor = make_detector(arguments) if arguments.weights else None
        teacher = open_teacher(arguments.teacher, arguments.device)
        output.mkdir(parents=True, exist_ok=True)  # fails, if it must, before the long work
        picks = selection.pick_photos(candidates, labelled, count, teacher, predictor)
        selection.write_round(output, picks, predictor, arguments.weights, arguments.format)

    for photo, reason in picks:
        print(printable(f"{photo['file_name']}: {reason}"))
    if len(picks) < count:
        print(f"Only {len(picks)} photos were left to choose from.")
    labels = f"with {arguments.format} pre-labels" if predictor else "without labels"
    print(f"Copied {len(picks)} photos to {output}, {labels}. {output / SHEET} shows them.")
    print(f"{'Correct' if predictor else 'Label'} them, then train with --data {output}.")
