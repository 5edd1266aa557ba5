"""The config files of transformers and timm: each setting is matched, or the weights are refused.

Tensors can all fit while the model that they were trained in computes something else.
"""

import re
from typing import Any

import numpy as np

from detr_d2.errors import UserError

Config = dict[str, Any]

_DETRS = ("detr", "table-transformer")
# Others, such as resnetblur50, have the same tensors and different layers between them.
_PLAIN_RESNET = re.compile(
    r"(microsoft/resnet-|(timm/)?((tv|ssl|swsl|ig|gluon|wide)_)?resne(t|xt))"
    r"(18|34|50|101|152)(_2|_v1b|_\d+x\d+d)?(\.\w+)?"
)


class _UnsupportedError(Exception):
    """Its text is the setting."""


def hub_facts(name: str, config: Config) -> dict[str, Any]:
    """Our config's values for what `config.json` records and the tensors do not show."""
    try:
        if config.get("model_type") in _DETRS:
            return _detr_facts(config) | _backbone_facts(config)
        if "architecture" in config:  # timm
            _require_plain_resnet(config["architecture"])
        elif "model_type" in config:
            return _resnet_facts(config)
        return {}
    except _UnsupportedError as setting:
        raise UserError(
            f"{name} has {setting} in its config.json, and would compute something else here. "
            "Give the weights of a standard DETR, Table Transformer or ResNet."
        ) from None


def hub_pixel_statistics(preprocessor: Config) -> dict[str, Any]:
    """The mean and the deviation of an image processor, or of timm's `pretrained_cfg`."""
    mean = preprocessor.get("image_mean", preprocessor.get("mean"))
    std = preprocessor.get("image_std", preprocessor.get("std"))
    if not preprocessor.get("do_normalize", True):
        mean, std = 0, 1
    if mean is None or std is None:
        return {}
    scale = preprocessor.get("rescale_factor", 1 / 255) if preprocessor.get("do_rescale", 1) else 1
    return {
        key: (np.broadcast_to(values, 3) / scale).round(3).tolist()
        for key, values in (("MODEL.PIXEL_MEAN", mean), ("MODEL.PIXEL_STD", std))
    }


def _detr_facts(config: Config) -> dict[str, Any]:
    _require(config, activation_function="relu", num_channels=3)
    for setting, default in (("attention_heads", 8), ("ffn_dim", 2048)):
        if config.get(f"decoder_{setting}", default) != config.get(f"encoder_{setting}", default):
            raise _UnsupportedError(f"a decoder_{setting} unlike its encoder_{setting}")
    if config.get("auxiliary_loss"):  # each decoder layer then reads a normalised input
        raise _UnsupportedError("auxiliary_loss True (set it to false to use it regardless)")
    return {"MODEL.DETR.NHEADS": config.get("encoder_attention_heads", 8)}


def _backbone_facts(config: Config) -> dict[str, Any]:
    backbone = config.get("backbone_config")
    if not backbone:  # transformers 4 describes timm's backbones at the top level
        backbone = {"model_type": "timm_backbone", "backbone": config.get("backbone") or "resnet50"}
        if config.get("dilation") and config.get("use_timm_backbone", True):
            backbone["output_stride"] = 16
        backbone |= config.get("backbone_kwargs") or {}
    stages = backbone.get("out_indices") or backbone.get("_out_indices") or [-1]
    if stages[-1] not in (4, -1):
        raise _UnsupportedError(f"out_indices {stages}")
    if backbone.get("model_type") != "timm_backbone":  # its own ResNet ignores `dilation`
        return _resnet_facts(backbone) | {"MODEL.RESNETS.RES5_DILATION": 1}
    _require_plain_resnet(backbone["backbone"])
    stride = backbone.get("output_stride") or 32
    has_basic_blocks = re.search(r"resnet-?(18|34)", backbone["backbone"])  # which cannot dilate
    if stride != 32 and (stride != 16 or has_basic_blocks):
        raise _UnsupportedError(f"output_stride {stride} for {backbone['backbone']}")
    return {"MODEL.RESNETS.RES5_DILATION": 32 // stride}


def _resnet_facts(config: Config) -> dict[str, Any]:
    _require(config, model_type="resnet", hidden_act="relu", num_channels=3)
    _require(config, downsample_in_first_stage=False)
    if config.get("layer_type") == "basic":
        return {}
    return {"MODEL.RESNETS.STRIDE_IN_1X1": config.get("downsample_in_bottleneck", False)}


def _require(config: Config, **values: Any) -> None:
    for key, value in values.items():
        if config.get(key, value) != value:
            raise _UnsupportedError(f"{key} {config[key]}")


def _require_plain_resnet(architecture: str) -> None:
    if not _PLAIN_RESNET.fullmatch(architecture):
        raise _UnsupportedError(f"the backbone {architecture}")
