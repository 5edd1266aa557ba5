"""What each loss of pretraining adds: short runs on a quarter of groceries, each without one.

Naming is the region classifier's accuracy on the true boxes of the validation photos, fitted on the
250 labelled ones. COCO AP is the published detector's on that backbone: what its transformer kept.
"""

import argparse
from functools import partial
from pathlib import Path

import torch

from benchmarks.runs import FOLDER, run, table
from detr_d2 import DetrTrainer
from detr_d2.checkpoint.loading import load_weights
from detr_d2.config.loading import load_config
from detr_d2.data.dataset_mapper import unaugmented_sample
from detr_d2.data.datasets.loading import Records
from detr_d2.device import autocast, training_dtype
from detr_d2.modeling.batch import pad_images, pad_targets, sample_shape
from detr_d2.modeling.build import build_model
from detr_d2.modeling.heads.region_classifier import embedding_scale
from detr_d2.modeling.meta_arch import Detr
from detr_d2.recipe.resolve import Resolved, resolve

STEPS = 125  # two passes over the photos
VARIANTS = {
    "the solved projection alone": {"SOLVER.MAX_ITER": 1, "SOLVER.BASE_LR": 1e-12},
    "all three": {},
    "no loss_distill": {"SIMCLR.DISTILL_WEIGHT": 0},
    "no loss_ntxent": {"SIMCLR.NTXENT_WEIGHT": 0},
    "no loss_drift": {"SIMCLR.DRIFT_WEIGHT": 0},
}


def quarter_of_the_photos(data: Path) -> Path:
    folder = FOLDER / "groceries-quarter"
    folder.mkdir(parents=True, exist_ok=True)
    for photo in sorted(data.glob("groceries/train/*.jpg"))[::4]:
        if not (link := folder / photo.name).exists():
            link.symlink_to(photo)
    return folder


def start_of_fine_tuning(backbone: Path, settings: dict[str, object]) -> tuple[Resolved, Detr]:
    resolved = resolve(
        load_config("detr_r50_finetune", settings | {"MODEL.WEIGHTS": backbone}), "train"
    )
    model = build_model(resolved.cfg).eval()
    load_weights(model, resolved.sources, resolved.data.classes)
    return resolved, model


@torch.no_grad()
def naming_accuracy(data: Path, backbone: Path) -> float:
    settings = {
        "DATASETS.TRAIN": data / "groceries/train/annotations_250.json",
        "DATASETS.TEST": data / "groceries/val/annotations.json",
        "INPUT.MIN_SIZE_TRAIN": 224,
    }
    resolved, model = start_of_fine_tuning(backbone, settings)
    cfg, device = resolved.cfg, model.device

    def examples(records: Records) -> list[torch.Tensor]:
        per_image = []
        for index, record in enumerate(records):
            samples = [unaugmented_sample(cfg, record, with_masks=False)]
            pixels, _ = pad_images(samples, sample_shape(samples[0])[:2], device)
            targets = pad_targets(samples, len(model.is_thing), device)
            with autocast(device, training_dtype(cfg)):
                embeddings = model.network.embed_regions(pixels, targets.boxes)[0]
            labels = targets.labels[0]
            per_image.append((embeddings, labels, torch.full_like(labels, index)))
        return [torch.cat(parts) for parts in zip(*per_image, strict=True)]

    labelled, classifier = examples(resolved.data.train), model.network.region_classifier
    classifier.fit(*labelled, embedding_scale(*labelled))
    embeddings, labels, _ = examples(*resolved.data.tests.values())
    predicted = classifier.classify(torch.zeros_like(classifier.bias), embeddings).argmax(1)
    return 100 * (predicted == labels).float().mean().item()


def coco_ap(data: Path, backbone: Path) -> float:
    labels = data / "coco_val/annotations/instances_val2017.json"
    settings = {
        "DATASETS.TRAIN": labels,
        "DATASETS.TEST": labels,
        "TEST.SCORE_SEEN_IMAGES": True,  # nothing is trained here
        "TEST.PRECISION": "auto",
        "INPUT.MIN_SIZE_TRAIN": 416,
        "MODEL.DETR.PROJECTION_DIM": 0,
        "OUTPUT_DIR": backbone.parent,
    }
    resolved, model = start_of_fine_tuning(backbone, settings)
    return DetrTrainer.test(resolved.cfg, model)["bbox"]["AP"]


def measure(data: Path, photos: Path, variant: str, seed: int) -> dict[str, float]:
    name = f"losses-{variant.split()[-1]}-{seed}"
    settings = {"SOLVER.MAX_ITER": STEPS, "SEED": seed} | VARIANTS[variant]
    run(name, "pretrain", "--images", photos, settings=settings)
    backbone = FOLDER / name / "backbone.pth"
    return {"naming": naming_accuracy(data, backbone), "COCO AP": coco_ap(data, backbone)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--only", default="", help="a pattern that row names must match")
    options = parser.parse_args()
    data = options.data.resolve()
    photos = quarter_of_the_photos(data)
    rows = {variant: partial(measure, data, photos, variant) for variant in VARIANTS}
    table(rows, options.seeds, options.only)


if __name__ == "__main__":
    main()
