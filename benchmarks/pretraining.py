"""What pretraining gains. DATA holds the datasets that docs/accuracy.md lists.

`gains` prints the table. `labels` prints AP against the number of labels, and plots it.
`cost` prints the time of a prediction by the models that `gains` has trained.
"""

import argparse
import random
import time
from collections import Counter
from functools import partial
from pathlib import Path
from statistics import mean

from matplotlib.figure import Figure

from benchmarks.accuracy import Rows, training_photos
from benchmarks.runs import FOLDER, evaluate, run, table, train
from detr_d2 import Predictor, read_image
from detr_d2.files import read_json, write_json

SIZES = {"groceries": 224, "coins": 240, "cards": 224}
SIZES |= {"bccd": 240, "balloon": 240, "roboflow_rbc": 256}
FEW_LABELS = {
    "groceries": "train/annotations_250.json",
    "coins": "train/annotations_40.json",
    "cards": "train_labels.csv",
}
SHORT = {"SOLVER.MAX_ITER": 100}  # for the sets that are labelled in full
COUNTS = (25, 100, 250)
_SHARE_IN_STEPS = 0.8  # of a run's seconds; it errs on the side of the longer baseline
ALONE, PRETRAINED = "labels only", "two commands"
UNLABELED, KEPT = "two commands with --unlabeled", "teacher kept"


def run_name(name: str, labels: str, start: str, steps: int, seed: int) -> str:
    return f"{name}-{labels}-{start.split()[-1]}-{steps}-{seed}"


def pretraining_seconds(data: Path, name: str) -> float:
    words = "pretrain", "--images", training_photos(data, name)
    return run(f"{name}-distilled", *words, settings={})["cpu_seconds"]


def fine_tune(
    data: Path, name: str, start: str, seed: int, labels: Path | None = None, steps: int = 0
) -> dict[str, float]:
    """The seeds share one pretrained backbone. CPU seconds include its pretraining."""
    settings: dict[str, object] = {"INPUT.MIN_SIZE_TRAIN": SIZES[name], "SEED": seed}
    settings["TEST.SCORE_SEEN_IMAGES"] = True  # or --unlabeled would be scored on fewer images
    if name == "cards":
        settings["DATASETS.TEST"], labels = "test", few_cards(data)
    if name in FEW_LABELS:
        labels = labels or data / name / FEW_LABELS[name]
        settings |= {"DATASETS.TRAIN": labels} | ({"SOLVER.MAX_ITER": steps} if steps else {})
    else:
        settings |= SHORT
    photos, seconds = training_photos(data, name), 0.0
    if start in (PRETRAINED, UNLABELED):
        seconds = pretraining_seconds(data, name)
        settings["MODEL.WEIGHTS"] = FOLDER / f"{name}-distilled/backbone.pth"
    flags = {
        UNLABELED: ["--unlabeled", photos],
        KEPT: ["--config-file", "detr_r50_teacher_finetune"],
    }
    folder = run_name(name, labels.stem if labels else "all", start, steps, seed)
    results = train(folder, data / name, settings, *flags.get(start, []))
    return {"AP": results["bbox"]["AP"], "CPU seconds": seconds + results["cpu_seconds"]}


def without_classifier(data: Path, start: str, seed: int) -> dict[str, float]:
    """Training steps never run the teacher, so without it that model is one of labels only."""
    fine_tune(data, "groceries", start, seed)
    model = run_name("groceries", "annotations_250", start, 0, seed)
    settings = {"MODEL.TEACHER.KEEP": False, "MODEL.DETR.PROJECTION_DIM": 0}
    settings["TEST.SCORE_SEEN_IMAGES"] = True
    results = evaluate(f"{model}-bare", model, data / "groceries/val/annotations.json", settings)
    return {"AP": results["bbox"]["AP"]}


def as_long(data: Path, name: str, usual_steps: int, seed: int) -> dict[str, float]:
    """Labels only, for as many seconds as the two commands take."""
    before = pretraining_seconds(data, name)
    fine_tuning = fine_tune(data, name, PRETRAINED, seed)["CPU seconds"] - before
    more = before / (fine_tuning * _SHARE_IN_STEPS)
    return fine_tune(data, name, ALONE, seed, steps=round(usual_steps * (1 + more)))


def gains(data: Path) -> Rows:
    rows: Rows = {}
    for name in SIZES:
        for start in (ALONE, PRETRAINED, *((UNLABELED, KEPT) if name in FEW_LABELS else ())):
            rows[f"{name}: {start}"] = partial(fine_tune, data, name, start)
    rows[f"groceries: {ALONE}"] = partial(without_classifier, data, KEPT)
    rows[f"groceries: {PRETRAINED}, no branch"] = partial(without_classifier, data, PRETRAINED)
    for name in ("coins", "cards"):
        rows[f"{name}: {ALONE}, as long"] = partial(as_long, data, name, 300)
    return rows


def few_cards(data: Path) -> Path:
    """The labels of 40 photos, drawn at random."""
    header, *lines = (data / "cards" / FEW_LABELS["cards"]).read_text().splitlines()
    names = sorted({line.split(",")[0] for line in lines})
    chosen = set(random.Random(0).sample(names, 40))
    kept = [f"{data}/cards/train/{line}" for line in lines if line.split(",")[0] in chosen]
    path = FOLDER / "cards-labels/annotations_40.csv"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join([header, *kept]))
    return path


def fewer_labels(data: Path, count: int) -> Path:
    """As many photos of each class, out of groceries' 250."""
    labels = data / "groceries" / FEW_LABELS["groceries"]
    content = read_json(labels)
    if count == len(content["images"]):
        return labels
    classes = {item["image_id"]: item["category_id"] for item in content["annotations"]}
    taken: Counter[int] = Counter()
    images = {}
    for image in content["images"]:
        taken[label := classes[image["id"]]] += 1
        if taken[label] <= count // len(content["categories"]):
            images[image["id"]] = image | {"file_name": str(labels.parent / image["file_name"])}
    annotations = [item for item in content["annotations"] if item["image_id"] in images]
    path = FOLDER / f"groceries-labels/annotations_{count}.json"
    write_json(path, content | {"images": list(images.values()), "annotations": annotations})
    return path


def by_labels(data: Path) -> Rows:
    return {
        f"{count} photos: {start}": partial(
            fine_tune, data, "groceries", start, labels=fewer_labels(data, count)
        )
        for count in COUNTS
        for start in (ALONE, PRETRAINED)
    } | {f"{COUNTS[-1]} photos: {ALONE}": partial(without_classifier, data, KEPT)}


def print_cost(data: Path) -> None:
    photos = [read_image(str(path)) for path in sorted(data.glob("groceries/val/*.jpg"))[:32]]
    for label, start, overrides in [
        ("DETR alone", PRETRAINED, {"MODEL.DETR.PROJECTION_DIM": 0}),
        ("with the frozen branch", PRETRAINED, {}),
        ("with the teacher", KEPT, {}),
    ]:
        weights = FOLDER / run_name("groceries", "annotations_250", start, 0, 0) / "model_final.pth"
        predictor = Predictor(weights, device="cpu", precision="auto", overrides=overrides)
        predictor(photos[:8], "RGB")
        began = time.process_time()
        predictor(photos, "RGB")
        milliseconds = 1000 * (time.process_time() - began) / len(photos)
        millions = sum(one.numel() for one in predictor.model.parameters()) / 1e6
        print(f"| {label} | {millions:.0f} M parameters | {milliseconds:.0f} CPU ms a photo |")


def plot(rows: Rows, seeds: list[int], path: Path) -> None:
    figure = Figure((5, 3.2), layout="constrained")
    axes = figure.add_subplot(xlabel="Labelled photos (Freiburg Groceries)", ylabel="AP")
    for start, label in ((PRETRAINED, "With pretraining"), (ALONE, "Without")):
        runs = (rows[f"{count} photos: {start}"] for count in COUNTS)
        axes.plot(COUNTS, [mean(row(s)["AP"] for s in seeds) for row in runs], "o-", label=label)
    axes.set(xticks=COUNTS, ylim=0)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("table", choices=("gains", "labels", "cost"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--only", default="", help="a pattern that row names must match")
    parser.add_argument("--plot", type=Path, default=FOLDER / "labels.png")
    options = parser.parse_args()
    if options.table == "cost":
        return print_cost(options.data)
    rows = (gains if options.table == "gains" else by_labels)(options.data.resolve())
    table(rows, options.seeds, options.only)
    if options.table == "labels" and not options.only:
        plot(rows, options.seeds, options.plot)


if __name__ == "__main__":
    main()
