"""The time and memory of a fine-tuning step on images with few objects, and with very many."""

import argparse
import math
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import repeat
from typing import Any

# Task and objects an image. Each row of many follows the row that it is compared with.
ROWS = [("boxes", 10), ("boxes", 1000), ("masks", 10), ("masks", 100)]
BATCH, TIMED_STEPS = 4, 2


def crowded_sample(size: int, objects: int, masks: bool) -> dict[str, Any]:
    """Bright squares on noise, which together would cover a third of the image."""
    import torch
    from detectron2.structures import BitMasks, Boxes, Instances

    side = max(2, round(size / math.sqrt(3 * objects)))
    corners = torch.randint(size - side, (objects, 2))
    image = torch.randint(128, (3, size, size), dtype=torch.uint8)
    bitmasks = torch.zeros(objects if masks else 1, size, size, dtype=torch.bool)
    for index, (x, y) in enumerate(corners.tolist()):
        image[:, y : y + side, x : x + side] = 255
        bitmasks[index if masks else 0, y : y + side, x : x + side] = True
    boxes = Boxes(torch.cat([corners, corners + side], dim=1))
    instances = Instances((size, size), gt_boxes=boxes, gt_classes=torch.zeros(objects).long())
    if masks:
        instances.gt_masks = BitMasks(bitmasks)
    return {"image": image, "instances": instances}


def measure(task: str, objects: int, size: int, overrides: list[str]) -> tuple[float, float]:
    """CPU seconds a step, and the process's peak GB. Only a fresh process imports torch."""
    import torch
    from detectron2.solver import build_lr_scheduler
    from detectron2.utils.events import EventStorage

    from detr_d2.checkpoint.loading import load_weights
    from detr_d2.config.loading import load_config, pair_up
    from detr_d2.data.datasets.records import Category
    from detr_d2.device import tune_cpu
    from detr_d2.engine.solver import build_optimizer
    from detr_d2.engine.train_loop import StepTrainer
    from detr_d2.modeling.build import build_model
    from detr_d2.recipe.from_weights import read_sources

    settings = {
        "MODEL.DEVICE": "cpu",
        "MODEL.MASK_ON": task == "masks",
        "MODEL.DETR.NUM_CLASSES": 1,
        "MODEL.DETR.NUM_OBJECT_QUERIES": 100 if objects <= 100 else round(1.25 * objects),
        "SOLVER.MAX_ITER": 100,
        "SOLVER.WARMUP_ITERS": 0,
        "SOLVER.STEPS": (),
    }
    cfg = load_config("detr_r50_finetune", settings | pair_up(overrides))
    torch.manual_seed(0)
    tune_cpu()  # as the trainer does
    model = build_model(cfg)
    load_weights(model, read_sources(cfg), [Category(1, "square")])
    batch = [crowded_sample(size, objects, task == "masks") for _ in range(BATCH)]
    optimizer = build_optimizer(cfg, model)
    trainer = StepTrainer(cfg, model, repeat(batch), optimizer, build_lr_scheduler(cfg, optimizer))
    with EventStorage():
        trainer.run_step()
        start = time.process_time()
        for _ in range(TIMED_STEPS):
            trainer.run_step()
    seconds = (time.process_time() - start) / TIMED_STEPS
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=320, help="side of the square images")
    parser.add_argument("--task", choices=["boxes", "masks"], help="only its rows")
    parser.add_argument("overrides", nargs="*", metavar="KEY VALUE")
    options = parser.parse_args()
    print("| Task | Objects an image | CPU seconds a step | Peak GB |\n" + "|---" * 4 + "|")
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for task, objects in ROWS:
            if options.task in (None, task):
                job = pool.submit(measure, task, objects, options.size, options.overrides)
                print("| {} | {:,} | {:.2f} | {:.2f} |".format(task, objects, *job.result()))


if __name__ == "__main__":
    main()
