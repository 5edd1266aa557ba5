"""Models small enough to train in a test, and ways to run the programs on them."""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import torch
from detectron2.solver import build_lr_scheduler
from detectron2.structures import BitMasks, Boxes, Instances

from detr_d2.cli.main import main
from detr_d2.config.automatic import apply_base_values
from detr_d2.config.loading import load_config
from detr_d2.engine.solver import build_optimizer
from detr_d2.engine.train_loop import StepTrainer
from detr_d2.modeling.build import build_model

ROOT = Path(__file__).parents[1]
RESNET = {
    "MODEL.DEVICE": "cpu",
    "MODEL.WEIGHTS": "",
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 8,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 16,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 4,
    "SOLVER.MAX_ITER": 4,
    "SOLVER.AMP.ENABLED": False,
    "DATALOADER.NUM_WORKERS": 0,
}
SIZES = {"INPUT.MIN_SIZE_TRAIN": 64, "INPUT.MIN_SIZE_TEST": 64, "SOLVER.IMS_PER_BATCH": 4}
TINY = {
    **RESNET,
    **SIZES,
    "MODEL.BASE_WEIGHTS": "",
    "MODEL.TEACHER.WEIGHTS": "",
    "MODEL.DETR.HIDDEN_DIM": 64,
    "MODEL.DETR.NHEADS": 4,
    "MODEL.DETR.DIM_FEEDFORWARD": 32,
    "MODEL.DETR.ENC_LAYERS": 1,
    "MODEL.DETR.DEC_LAYERS": 2,
    "MODEL.DETR.NUM_OBJECT_QUERIES": 10,
    "TEST.EVALUATIONS": 1,
    "TEST.LOSS_IMAGES": 2,
}
SIMCLR = RESNET | {"SIMCLR.INPUT_SIZE": 32, "SIMCLR.HIDDEN_DIM": 32, "SOLVER.IMS_PER_BATCH": 8}
SIMCLR |= {"MODEL.TEACHER.WEIGHTS": ""}


def words(*parts, **overrides):
    """Dicts become KEY VALUE pairs."""
    flat = []
    for part in (*parts, overrides):
        flat += [x for pair in part.items() for x in pair] if isinstance(part, dict) else [part]
    return list(map(str, flat))


def run(*parts, **overrides):
    main(words(*parts, **overrides))


def start(*parts, **overrides):
    """A real process; the first part is a script or `-m`."""
    return subprocess.Popen(
        [sys.executable, *words(*parts, **overrides)],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def finish(process, status=0):
    output = process.communicate(timeout=240)[0]
    assert process.returncode == status, output
    assert "Traceback" not in output
    return output


def refusal(capsys, *parts, **overrides):
    """The one message with which a command exits with status 2."""
    try:
        run(*parts, **overrides)
    except SystemExit as stop:
        assert stop.code == 2
        return capsys.readouterr().err
    raise AssertionError("the command was accepted")


def tiny_config(overrides=None, config="base_detr"):
    cfg = load_config(config, TINY | {"MODEL.DETR.NUM_CLASSES": 3} | (overrides or {}))
    apply_base_values(cfg)
    return cfg


def tiny_model(overrides=None):
    return build_model(tiny_config(overrides))


def step_trainer(cfg, batches):
    """`.train(0, steps)` runs it."""
    cfg.SOLVER.WARMUP_ITERS, cfg.SOLVER.STEPS = 0, ()
    model = build_model(cfg)
    optimizer = build_optimizer(cfg, model)
    return StepTrainer(cfg, model, batches, optimizer, build_lr_scheduler(cfg, optimizer))


def sample(height, width, objects, classes=3):
    corners = torch.rand(objects, 2) * 0.5
    scale = torch.tensor([width, height] * 2)
    boxes = torch.cat([corners, corners + 0.1 + torch.rand(objects, 2) * 0.4], 1) * scale
    masks = torch.zeros(objects, height, width, dtype=torch.bool)
    for mask, (x0, y0, x1, y1) in zip(masks, boxes.int().tolist(), strict=True):
        mask[y0:y1, x0:x1] = True
    instances = Instances(
        (height, width),
        gt_boxes=Boxes(boxes),
        gt_classes=torch.randint(classes, (objects,)),
        gt_masks=BitMasks(masks),
    )
    image = torch.randint(256, (3, height, width), dtype=torch.uint8)
    return {"image": image, "instances": instances, "file_name": f"{height}x{width}.jpg"}


def detections(boxes, scores, classes=None, size=(100, 100)):
    return Instances(
        size,
        pred_boxes=Boxes(torch.tensor(boxes, dtype=torch.float32).reshape(-1, 4)),
        scores=torch.tensor(scores),
        pred_classes=torch.tensor(classes or [0] * len(scores), dtype=torch.long),
    )


@contextmanager
def edited(path):
    """A JSON file's content, which is written back."""
    content = json.loads(path.read_text())
    yield content
    path.write_text(json.dumps(content))


def saved(path):
    return torch.load(path, weights_only=True)
