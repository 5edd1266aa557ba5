"""Everything around the model, at a usual size and at ten times that.

python -m benchmarks.scaling [--only select convert]
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from detr_d2.data.scenes import draw_scene, write_scenes

MODEL = ["--weights", "hf://facebook/detr-resnet-50", "--size", 224]
FORMATS = ["coco", "yolo", "labelme", "labelstudio"]


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    gigabytes: float


def program(*words: object, until: str = "") -> Cost:
    """Of a command, up to the output line that holds `until`. Memory is its peak."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "detr_d2", *map(str, words)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    reached = any(until and until in line for line in process.stdout)
    seconds = time.perf_counter() - start
    if reached:
        process.kill()
    _, status, usage = os.wait4(process.pid, 0)
    if status and not reached:
        sys.exit(f"failed: {words}")
    return Cost(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**20)


@cache
def coco_sized(root: Path, images: int) -> Path:
    """COCO's 7.3 objects an image, with polygons of 24 points, on links to a few photos."""
    folder, rng = root / f"coco{images}", np.random.default_rng(0)
    write_scenes(folder / "val", 4, seed=0, size=(480, 640))
    write_scenes(folder / ".source", 1, seed=1, size=(480, 640), labels=False)
    photo, train = next(folder.glob(".source/*.jpg")), folder / "train"
    train.mkdir()
    for index in range(images):
        if index % 50_000 == 0:  # file systems limit the links to one file
            (source := train / f"{index}.jpg").write_bytes(photo.read_bytes() + b"\xff\xd9")
        else:
            os.link(source, train / f"{index}.jpg")
    angles = np.linspace(0, 6, 24)
    circle = np.stack([np.cos(angles), np.sin(angles)], 1)
    with (train / "annotations.json").open("w") as file:
        categories = json.loads((folder / "val/annotations.json").read_text())["categories"]
        listed = [
            {"id": i, "file_name": f"{i}.jpg", "width": 640, "height": 480} for i in range(images)
        ]
        file.write(
            json.dumps({"images": listed, "categories": categories})[:-1] + ', "annotations": ['
        )
        for number, (x, y, r) in enumerate(
            rng.uniform((90, 90, 5), (550, 390, 90), (int(7.29 * images), 3))
        ):
            entry = {"id": number, "image_id": number % images, "category_id": 1 + number % 3}
            entry["bbox"] = [round(value, 2) for value in (x - r, y - r, 2 * r, 2 * r)]
            entry["segmentation"] = [(circle * r + (x, y)).round(2).ravel().tolist()]
            file.write("," * bool(number) + json.dumps(entry))
        file.write("]}")
    return folder


@cache
def photos(root: Path, count: int) -> Path:
    write_scenes(folder := root / f"photos{count}", count, seed=2, size=(480, 640), labels=False)
    return folder


def aerial(root: Path, images: int) -> Path:
    """Links to a photo of 12 megapixels, with 200 objects of 16 pixels in each."""
    folder, rng = root / f"aerial{images}", np.random.default_rng(0)
    for split, count in [("train", images), ("val", 1)]:
        (folder / split).mkdir(parents=True)
        scene = np.tile(draw_scene(rng, 500, 500)[0], (6, 8, 1))
        Image.fromarray(scene).save(folder / split / "0.jpg")
        for index in range(1, count):
            os.link(folder / split / "0.jpg", folder / split / f"{index}.jpg")
        corners = enumerate(rng.integers((3984, 2984), size=(200 * count, 2)))
        rows = (f"{n % count}.jpg,{x},{y},{x + 16},{y + 16},car\n" for n, (x, y) in corners)
        (folder / split / "boxes.csv").write_text("".join(rows))
    return folder


def start_up(config: str, dataset: Callable[[Path, int], Path], root: Path, images: int) -> Cost:
    words = ["--config-file", config, "--data", dataset(root, images)]
    return program("train", *words, "OUTPUT_DIR", root / "out", until="Steps 1 to")


def check(root: Path, images: int) -> Cost:
    return program("check", coco_sized(root, images))


def convert(name: str, root: Path, images: int) -> Cost:
    return program("convert", coco_sized(root, images), "--format", name, "--output", root / "out")


def on_photos(words: list[object], root: Path, count: int) -> Cost:
    return program(*words, "--input", photos(root, count), "--output", root / "out")


def video(root: Path, frames: int) -> Cost:
    writer = cv2.VideoWriter(str(root / "a.mp4"), cv2.VideoWriter.fourcc(*"mp4v"), 25, (640, 480))
    scene = draw_scene(np.random.default_rng(0), 480, 640)[0]
    for frame in range(frames):
        writer.write(np.roll(scene, frame, 1))
    writer.release()
    return program("predict", *MODEL, "--input", root / "a.mp4", "--output", root / "out")


def tiled(root: Path, megapixels: int) -> Cost:
    side = round(megapixels**0.5 * 1000)
    scene = np.tile(draw_scene(np.random.default_rng(0), 500, 500)[0], (10, 10, 1))[:side, :side]
    Image.fromarray(scene).save(photo := root / "large.jpg")
    return program("predict", *MODEL, "--input", photo, "--tile", 400, "--output", root / "out")


def report(root: Path, steps: int) -> Cost:
    lines = (
        json.dumps({"iteration": i, "total_loss": 1 / (i + 1), "lr": 1e-4})
        for i in range(0, steps, 20)
    )
    (root / "metrics.json").write_text("\n".join(lines))
    return program("report", root)


def checkpoint(root: Path, millions: int) -> Cost:
    import torch  # only now: a child's peak memory starts at this process's

    from detr_d2.checkpoint.writing import save_checkpoint

    model = torch.nn.Embedding(millions * 1000, 1000)
    start, cpu_start = time.perf_counter(), time.process_time()
    save_checkpoint(path := root / "model.pth", model, {})
    seconds = time.perf_counter() - start, time.process_time() - cpu_start
    return Cost(*seconds, path.stat().st_size / 2**30)


SELECT = ["select", "--count", 10]
BOXES, MASKS = "detr_r50_finetune", "detr_r50_masks_finetune"
ROWS: list[tuple[str, Callable[[Path, int], Cost], int]] = [
    ("Start to first step, boxes (images)", partial(start_up, BOXES, coco_sized), 1_180),
    ("Start to first step, masks (images)", partial(start_up, MASKS, coco_sized), 1_180),
    ("Start to first step, tiles (12-megapixel photos)", partial(start_up, BOXES, aerial), 30),
    ("`check` (images)", check, 1_180),
    *((f"`convert --format {name}` (images)", partial(convert, name), 500) for name in FORMATS),
    ("`select` (photos)", partial(on_photos, SELECT), 20),
    ("`select --weights` at 224 px (photos)", partial(on_photos, [*SELECT, *MODEL]), 20),
    (
        "`predict --format coco` at 224 px (photos)",
        partial(on_photos, ["predict", *MODEL, "--format", "coco"]),
        20,
    ),
    ("`report` (steps)", report, 55_000),
    ("`predict` on video at 224 px (frames)", video, 40),
    ("`predict --tile 400` at 224 px (megapixels)", tiled, 2),
    ("Saving a checkpoint (million values; GB on disk)", checkpoint, 41),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="rows with one of these words")
    words = parser.parse_args().only
    print("| work " + "| size | seconds | CPU s | GB " * 2 + "|\n" + "|---" * 9 + "|")
    with TemporaryDirectory() as scratch:
        root = Path(scratch)
        for name, work, usual in ROWS:
            if any(word in name for word in words):
                cells = []
                for size in (usual, 10 * usual):
                    cells.append("{:,} | {:.1f} | {:.1f} | {:.1f}".format(size, *work(root, size)))
                    shutil.rmtree(root / "out", ignore_errors=True)
                print(f"| {name} | {' | '.join(cells)} |", flush=True)
    print(f"\n`detr-d2 --help`: {program('--help').seconds:.2f} s")


if __name__ == "__main__":
    main()
