"""Both stages and evaluation as plain functions. They print nothing and never exit."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from detectron2.config import CfgNode

from detr_d2.config.loading import apply_layer, load_config
from detr_d2.config.provenance import with_user_keys
from detr_d2.data.datasets.register import Paths, as_paths
from detr_d2.engine.base_trainer import BaseTrainer
from detr_d2.engine.run_folder import RunFolder
from detr_d2.engine.trainer import DetrTrainer
from detr_d2.pretraining.trainer import SimCLRTrainer

PathName = str | os.PathLike[str]
Overrides = Mapping[str, Any] | None


@dataclass(frozen=True)
class Run:
    """A finished run: its folder, the weights to use, and the content of its `results.json`."""

    folder: Path
    weights: Path
    results: dict[str, Any]


def pretrain(
    images: Paths = (),
    *,
    weights: PathName | None = None,
    output: PathName | None = None,
    config: PathName | CfgNode = "simclr_r50_distill",
    overrides: Overrides = None,
    resume: bool = False,
) -> Run:
    """Pretrain a backbone on the images below one or more folders. The rest is as in `train`.

    Example:
        backbone = detr_d2.pretrain("photos/", output="output/simclr").weights
    """
    cfg = make_config(config, overrides, weights, output, unlabeled=images)
    return _fit(SimCLRTrainer, cfg, resume, "backbone.pth")


def train(
    data: Paths = (),
    *,
    weights: PathName | None = None,
    output: PathName | None = None,
    unlabeled: Paths = (),
    negatives: Paths = (),
    config: PathName | CfgNode = "detr_r50_finetune",
    overrides: Overrides = None,
    resume: bool = False,
) -> Run:
    """Train a detector.

    Args:
        data: a dataset in any supported format, or several.
        weights: what to start from, such as a pretrained backbone.
        output: the run's folder.
        unlabeled: folders of photos for self-training.
        negatives: folders of photos that hold none of the classes, against false alarms.
        config: a YAML file, the name of a shipped or stock config, or a CfgNode.
        overrides: dotted config keys and their values.
        resume: go on from the last checkpoint in `output`.

    Example:
        run = detr_d2.train("my_dataset/", overrides={"SOLVER.MAX_ITER": 600})
        print(run.weights, run.results["bbox"]["AP"])
    """
    cfg = make_config(config, overrides, weights, output, data, unlabeled, negatives)
    return _fit(DetrTrainer, cfg, resume, "model_best.pth")


def evaluate(
    weights: PathName,
    data: Paths = (),
    *,
    split: str | None = None,
    negatives: Paths = (),
    output: PathName | None = None,
    config: PathName | CfgNode = "detr_r50_finetune",
    overrides: Overrides = None,
) -> dict[str, Any]:
    """A model's AP or PQ on a `split`, by default val. Without `output`, no file is kept.

    With `negatives`, folders of photos without objects, the results also count false alarms.

    Example:
        detr_d2.evaluate("output/detr/model_best.pth", "my_dataset/", split="test")["bbox"]["AP"]
    """
    overrides = {**(overrides or {}), **({"DATASETS.TEST": split} if split else {})}
    with ExitStack() as stack:
        output = output or overrides.get("OUTPUT_DIR") or stack.enter_context(TemporaryDirectory())
        cfg = make_config(config, overrides, weights, output, data, negatives=negatives)
        return DetrTrainer.evaluate(cfg)


def make_config(
    config: PathName | CfgNode,
    overrides: Overrides = None,
    weights: PathName | None = None,
    output: PathName | None = None,
    data: Paths = (),
    unlabeled: Paths = (),
    negatives: Paths = (),
) -> CfgNode:
    """The unresolved config that these arguments, or the like on a command line, stand for."""
    arguments = {
        "MODEL.WEIGHTS": weights,
        "OUTPUT_DIR": output,
        "DATASETS.SOURCES": as_paths(data),
        "DATASETS.UNLABELED": as_paths(unlabeled),
        "DATASETS.NEGATIVES": as_paths(negatives),
    }
    values = {**(overrides or {}), **{key: value for key, value in arguments.items() if value}}
    cfg = with_user_keys(config) if isinstance(config, CfgNode) else load_config(config)
    apply_layer(cfg, values)
    return cfg


def _fit(kind: type[BaseTrainer], cfg: CfgNode, resume: bool, result: str) -> Run:
    RunFolder(cfg.OUTPUT_DIR).check_usable(resume)  # before the wait for data and weights
    trainer = kind(cfg)
    trainer.resume_or_load(resume)
    results = trainer.train()
    return Run(trainer.folder.path, trainer.folder.path / result, results)
