"""Whether a run has a teacher or what one has left in the backbone, and of which shape."""

import json

from detectron2.config import CfgNode

from detr_d2.checkpoint.portable_names import PROJECTION, is_resnet
from detr_d2.checkpoint.teacher import read_architecture, read_teacher_tensors
from detr_d2.checkpoint.weights import Weights
from detr_d2.config.loading import lookup, update
from detr_d2.errors import UserError

_LARGEST_INPUT = 448  # attention's cost grows with the fourth power of the side


def plan_for_pretraining(cfg: CfgNode, sources: list[Weights]) -> None:
    if not cfg.MODEL.TEACHER.WEIGHTS:
        return
    _describe(cfg, "add --config-file simclr_r50_adapt")
    cfg.MODEL.TEACHER.INPUT_SIZE = cfg.MODEL.TEACHER.INPUT_SIZE or 224
    start = _backbone_source(sources)
    if start and cfg.SIMCLR.DRIFT_WEIGHT:
        name = "drift_proj.weight"
        if "network.input_proj.weight" in start.tensors:
            start.tensors[name] = start.tensors["network.input_proj.weight"]
        cfg.SIMCLR.DRIFT_DIM = len(start.tensors.get(name, ()))


def plan_for_training(
    cfg: CfgNode, sources: list[Weights], self_trains: bool, downloads: bool
) -> None:
    """Adds the teacher to `sources`, if the model is to keep it and they lack it."""
    teacher, detr = cfg.MODEL.TEACHER, cfg.MODEL.DETR
    if cfg.MODEL.META_ARCHITECTURE != "Detr":
        if teacher.KEEP:
            raise UserError("MODEL.TEACHER.KEEP needs MODEL.META_ARCHITECTURE Detr.")
        return
    holder = next((w for w in sources if w.facts.get("MODEL.TEACHER.KEEP")), None)
    if holder and "MODEL.TEACHER.KEEP" not in cfg.USER_KEYS:
        teacher.KEEP = True
    if teacher.KEEP and holder:
        teacher.ARCHITECTURE = holder.facts["MODEL.TEACHER.ARCHITECTURE"]
        if detr.FROZEN_WEIGHTS:  # its classifier was fitted at that size
            key = "MODEL.TEACHER.INPUT_SIZE"
            _set_required_value(cfg, key, holder.facts[key])
    elif teacher.KEEP and downloads:
        _describe(cfg, "add --config-file detr_r50_finetune")
        tensors = {f"network.teacher.vit.{k}": v for k, v in read_teacher_tensors(cfg).items()}
        sources.append(Weights(teacher.WEIGHTS, tensors))
    elif self_trains and teacher.WEIGHTS and downloads:
        _describe(cfg, 'add MODEL.TEACHER.WEIGHTS ""')
    if teacher.ARCHITECTURE:
        teacher.INPUT_SIZE = teacher.INPUT_SIZE or min(cfg.INPUT.MIN_SIZE_TEST, _LARGEST_INPUT)

    start = _backbone_source(sources)
    dim = len(start.tensors.get(f"{PROJECTION}region.weight", ())) if start else 0
    is_declined = "MODEL.DETR.PROJECTION_DIM" in cfg.USER_KEYS and not detr.PROJECTION_DIM
    is_declined |= bool(detr.RESNET_BLOCKS)  # the branch is a whole ResNet
    has_projection = detr.REGION_HEAD and not (teacher.KEEP or is_declined)
    if start or downloads:  # otherwise the file that has the projection may not have been read
        _set_required_value(cfg, "MODEL.DETR.PROJECTION_DIM", dim if has_projection else 0)
    if start and detr.PROJECTION_DIM:  # a detector has its branch; a backbone is copied into it
        resnet = {name: tensor for name, tensor in start.tensors.items() if is_resnet(name)}
        for name, tensor in resnet.items():
            start.tensors.setdefault(f"{PROJECTION}resnet.{name}", tensor)


def _set_required_value(cfg: CfgNode, key: str, required: int) -> None:
    if lookup(cfg, key) not in (0, required):
        raise UserError(
            f"{key} is {lookup(cfg, key)}, but these weights and settings require {required}. "
            "Leave the key out."
        )
    update(cfg, {key: required})


def _describe(cfg: CfgNode, way_without: str) -> None:
    teacher = cfg.MODEL.TEACHER
    try:
        if not teacher.WEIGHTS:
            raise UserError("None is named.")
        teacher.ARCHITECTURE = json.dumps(read_architecture(teacher.WEIGHTS))
    except UserError as error:
        raise UserError(
            f"The teacher, MODEL.TEACHER.WEIGHTS, cannot be used: {error}\n"
            f"To go on without a teacher, and with less accuracy, {way_without}."
        ) from error


def _backbone_source(sources: list[Weights]) -> Weights | None:
    return next((w for w in sources if any(map(is_resnet, w.tensors))), None)
