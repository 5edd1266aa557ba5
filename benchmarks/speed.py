"""Ours beside the peers: the same work in turn, each in a process of its own, loading included."""

import argparse
import json
import subprocess
import sys
import time
import timeit
from dataclasses import asdict, replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import torch
import transformers

from benchmarks.subsets import first_images
from benchmarks.work import Work
from detr_d2 import Predictor
from detr_d2.config.loading import load_config
from detr_d2.data.datasets.loading import load_data
from detr_d2.data.samplers import detection_sampler
from detr_d2.data.scenes import NAMES, write_scenes
from detr_d2.export.onnx_model import export_onnx
from detr_d2.files import write_json

COLUMNS = ("work", "side", "images/s (range)", "x peer", "x its best", "GB", "waiting", "GFLOP/s")
MULTI_SCALE = (480, 544, 608, 672, 736, 800)
# name: kind, task, short sides, batch and timed steps on a CPU, the same on a GPU of 16 GB, or None
WORKS = {
    "train": ("train", "boxes", MULTI_SCALE, (2, 6), (4, 24)),
    "train-small": ("train", "boxes", (240,), (4, 10), None),
    "train-512": ("train", "boxes", (512,), (16, 1), (16, 80)),
    "train-masks": ("train", "masks", (320,), (2, 3), (2, 12)),
    "train-panoptic": ("train", "panoptic", (320,), (2, 3), None),
    "predict": ("predict", "boxes", (800,), (1, 10), None),
    "predict-small": ("predict", "boxes", (320,), (1, 30), None),
    "predict-512": ("predict", "boxes", (512,), (1, 10), (1, 100)),
    "predict-batched": ("predict", "boxes", (800,), (4, 2), (8, 12)),
    "predict-masks": ("predict", "masks", (480,), (1, 4), (1, 30)),
    "simclr-128": ("simclr", "boxes", (128,), (32, 3), None),
    "simclr-224": ("simclr", "boxes", (224,), (16, 2), (64, 12)),
    "evaluate": ("evaluate", "boxes", (800,), (1, 0), (1, 0)),
    "evaluate-masks": ("evaluate", "masks", (320,), (1, 0), None),
}


def save_weights(folder: Path, random: bool) -> None:
    """The published detector, alone and under a random mask head; or all random, offline."""
    torch.manual_seed(0)
    if random:
        resnet = transformers.ResNetConfig(out_features=["stage1", "stage2", "stage3", "stage4"])
        names = dict(enumerate(["N/A", *NAMES]))
        config = transformers.DetrConfig(backbone_config=resnet, id2label=names)
        detector = transformers.DetrForObjectDetection(config)
        torch.nn.init.normal_(detector.model.query_position_embeddings.weight)
    else:
        detector = transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    segmenter = transformers.DetrForSegmentation(detector.config)
    segmenter.detr = detector
    segmenter.save_pretrained(folder / "masks")
    detector.save_pretrained(folder / "boxes")


def plan(name: str, folder: Path, options: argparse.Namespace) -> Work:
    kind, task, sizes, *shapes = WORKS[name]
    batch, steps = shapes[options.device == "cuda"] or shapes[0]
    if options.small:
        sizes, batch, steps = (96,), min(batch, 2), 1
    # A GPU plans and captures each shape, and the loader's workers start with a full queue.
    warm_up = 30 if options.device == "cuda" else 2
    steps += warm_up
    generated = folder / "scenes" / ("panoptic.json" if task == "panoptic" else "annotations.json")
    labels = generated if task == "panoptic" or not options.labels else options.labels
    if kind == "evaluate" and task == "masks":  # the peer takes seconds an image
        labels = first_images(labels, folder / "few.json", 16)
    records = load_data([str(labels)], [], task).train
    files = [record["file_name"] for record in records]
    batches = np.resize(files, (steps, batch)).tolist()
    if kind == "train":
        cfg = load_config(
            "detr_r50_finetune", {"SOLVER.IMS_PER_BATCH": batch, "SOLVER.MAX_ITER": steps}
        )
        sampled = detection_sampler(cfg, records, 1).batches(0, 0, 1)
        batches = [[files[index.image] for index in step] for step in sampled]
    elif kind == "evaluate":
        batches = [[file] for file in files]
    elif kind == "simclr":  # as many distinct files as the run reads, so that nothing is cached
        labels = folder / name
        labels.mkdir()
        for index, file in enumerate(np.ravel(batches)):
            (labels / f"{index}.jpg").symlink_to(file)

    weights, threshold = str(folder / ("boxes" if task == "boxes" else "masks")), 0.5
    if kind == "predict" and not options.labels:  # keep as many masks as a COCO photo has objects
        scores = Predictor(weights, threshold=0, size=sizes[0])(files[0])["instances"].scores
        threshold = float(scores[7])
    scales = np.resize(sizes, len(batches)).tolist()
    place = options.device, ""
    return Work(kind, task, weights, str(labels), batches, warm_up, scales, threshold, *place)


def measure(side: str, work: Work) -> dict[str, float]:
    with TemporaryDirectory() as scratch:
        write_json(path := Path(scratch, "work.json"), asdict(replace(work, scratch=scratch)))
        start = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-m", f"benchmarks.{side}", path], capture_output=True, text=True
        )
        seconds = time.perf_counter() - start
    if done.returncode:
        sys.exit(f"{side} failed:\n{done.stdout[-2000:]}{done.stderr[-4000:]}")
    return {"rate": len(work.batches) / seconds} | json.loads(done.stdout.splitlines()[-1])


def contenders(name: str, work: Work, options: argparse.Namespace) -> list[tuple[str, str]]:
    sides = [("peers", ""), ("peers", "best"), ("ours", "")]
    learning = work.kind in ("train", "simclr")
    if work.device == "cpu" or not learning:  # many CPUs have no bf16
        sides.append(("ours", "fp32"))
    if work.device == "cuda" and work.kind in ("train", "predict"):
        sides.append(("ours", "graphs"))
    if options.compiled and work.kind != "evaluate":
        sides += [("peers", "compiled"), *[("ours", "compiled")] * learning]
    if name == "predict" and options.onnx:
        export_onnx(
            work.weights, Path(work.weights, "int8.onnx"), str(Path(work.batches[0][0]).parent)
        )
        sides.append(("ours", "int8.onnx"))
    return sides


def peak(device: str, dtype: torch.dtype) -> float:
    """GFLOP/s of the work that the hardware is best at."""
    images = torch.randn(256 if device == "cuda" else 8, 256, 56, 56)
    convolution = torch.nn.Conv2d(256, 256, 3, padding=1).requires_grad_(False)
    images, convolution = (
        one.to(device, dtype, memory_format=torch.channels_last) for one in (images, convolution)
    )
    times = timeit.repeat(lambda: convolution(images)[0, 0, 0, 0].item(), number=1, repeat=20)
    return 2 * 9 * 256 * images.numel() / min(times) / 1e9


def compare(name: str, work: Work, options: argparse.Namespace) -> None:
    runs = {side: [] for side in contenders(name, work, options)}
    for _ in range(options.rounds):
        for side, variant in runs:
            runs[side, variant].append(measure(side, replace(work, variant=variant)))
    rates = {side: [run["rate"] for run in group] for side, group in runs.items()}
    best = max(median(group) for (side, _), group in rates.items() if side == "peers")
    counted = options.limit and work.kind != "evaluate"
    images_a_gflop = measure("ours", replace(work, variant="count"))["rate"] if counted else 0
    for side, group in rates.items():
        rate, last = median(group), runs[side][-1]
        cells = [
            name,
            " ".join(side),
            f"{rate:.2f} ({min(group):.2f}-{max(group):.2f})",
            f"{rate / median(rates['peers', '']):.2f}",
            f"{rate / best:.2f}",
            f"{last['memory']:.1f}",
            f"{last['waiting']:.1%}" if "waiting" in last else "",
            f"{rate / images_a_gflop:.0f}" if counted and side[0] == "ours" else "",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("works", nargs="*", metavar="WORK", help=f"default: all of {', '.join(WORKS)}")
    add(
        "--labels",
        type=Path,
        help="COCO instances to use, with the published weights; without it,"
        " generated images and random weights are used, and no network",
    )
    add("--rounds", type=int, default=3)
    add("--small", action="store_true", help="only check that everything runs")
    add("--compiled", action="store_true", help="also time torch.compile on both sides")
    add("--onnx", action="store_true", help="also time the model exported in int8")
    add("--limit", action="store_true", help="also compare GFLOP/s with the hardware's")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()

    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_scenes(folder / "scenes", 4 if options.small else 64, seed=0, size=(480, 640))
        save_weights(folder, random=not options.labels)
        if options.limit:
            for dtype in (torch.float32, torch.bfloat16):
                print(
                    f"One large convolution in {dtype}: {peak(options.device, dtype):.0f} GFLOP/s"
                )
        print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
        usual = [name for name in WORKS if WORKS[name][-1] or options.device == "cpu"]
        for name in options.works or usual:
            compare(name, plan(name, folder, options), options)


if __name__ == "__main__":
    main()
