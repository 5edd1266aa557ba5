"""`detr-d2 demo`: the whole product on generated images, through the commands that users run."""

import shlex
from itertools import count
from pathlib import Path

from PIL import Image

from detr_d2.cli.main import main
from detr_d2.data.scenes import write_scenes
from detr_d2.files import read_json
from detr_d2.visualization.drawing import contact_sheet, save_picture


def run_demo(output: Path) -> None:
    names = (output.with_name(f"{output.name}-{n}") if n > 1 else output for n in count(1))
    folder = next(name for name in names if not name.exists() or not any(name.iterdir()))
    photos, dataset = folder / "photos", folder / "dataset"
    write_scenes(photos, 64, seed=0, labels=False)
    write_scenes(dataset / "train", 96, seed=1)
    write_scenes(dataset / "val", 40, seed=2)

    _run("pretrain", "--images", photos, "SOLVER.MAX_ITER", 10, "OUTPUT_DIR", folder / "simclr")
    _run(
        *("train", "--data", dataset, "MODEL.WEIGHTS", folder / "simclr/backbone.pth"),
        *("INPUT.MIN_SIZE_TEST", 192, "SOLVER.MAX_ITER", 70, "TEST.EVALUATIONS", 1),
        *("OUTPUT_DIR", folder / "detr"),
    )
    weights = folder / "detr/model_final.pth"
    _run(
        "predict",
        "--weights",
        weights,
        "--input",
        dataset / "val/*.jpg",
        "--output",
        folder / "found",
    )

    pictures = [Image.open(path) for path in sorted((folder / "found").glob("*.jpg"))[:8]]
    save_picture(contact_sheet(pictures), folder / "detections.jpg")
    figures = read_json(folder / "detr/results.json")["bbox"]
    print(
        f"\nOn images that it did not train on: AP50 {figures['AP50']:.1f}, "
        f"AP {figures['AP']:.1f}.\n"
        f"Pictures: {folder / 'detections.jpg'}\nReport:   {folder / 'detr/report.html'}"
    )


def _run(*words: object) -> None:
    arguments = list(map(str, words))
    print(f"\n$ detr-d2 {shlex.join(arguments)}", flush=True)
    main(arguments)  # in this process, as each new one would import torch again
