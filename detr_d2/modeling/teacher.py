"""A frozen DINOv2, whose features tell classes apart from few labels."""

import json
from typing import Any, Self

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from torch import Tensor, nn

from detr_d2.errors import UserError
from detr_d2.modeling.attention import shape_agnostic_attention
from detr_d2.modeling.heads.region_head import pool_boxes
from detr_d2.modeling.normalize import Normalize

_MODELS = {"dinov2": "Dinov2Model", "dinov2_with_registers": "Dinov2WithRegistersModel"}
# transformers can fetch and run code on the word of other settings, so only these are passed on.
_SETTINGS = """model_type hidden_size num_hidden_layers num_attention_heads mlp_ratio hidden_act
    image_size patch_size qkv_bias layer_norm_eps use_swiglu_ffn use_mask_token
    num_register_tokens""".split()
_PIXEL_MEAN, _PIXEL_STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)


class Teacher(nn.Module):
    """It sees each image squeezed into a square, so its cost does not depend on the image."""

    @configurable
    def __init__(self, *, architecture: dict[str, Any], size: int, bgr: bool) -> None:
        super().__init__()
        model_class, config = transformers_model(architecture)
        self.vit = model_class(config).requires_grad_(False).eval()
        self.normalize, self.bgr = Normalize(_PIXEL_MEAN, _PIXEL_STD), bgr
        self.dim, self.cells = config.hidden_size, max(1, round(size / config.patch_size))
        self.size = self.cells * config.patch_size

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, object]:
        return {
            "architecture": teacher_architecture(cfg),
            "size": cfg.MODEL.TEACHER.INPUT_SIZE,
            "bgr": cfg.INPUT.FORMAT == "BGR",
        }

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """[B, 3, H, W] from 0 to 255 -> patch tokens [B, D, n, n] and the CLS token [B, D]."""
        pixels = self.normalize(images.flip(1) if self.bgr else images)
        pixels = F.interpolate(pixels, (self.size, self.size), mode="bilinear")
        with shape_agnostic_attention():
            tokens = self.vit(pixels).last_hidden_state
        patches = tokens[:, -(self.cells**2) :].unflatten(1, (self.cells, self.cells))
        return patches.permute(0, 3, 1, 2), tokens[:, 0]


def embed_with_tokens(patches: Tensor, cls_token: Tensor, boxes: Tensor) -> Tensor:
    """Region embeddings [B, Q, 2D] of normalized boxes [B, Q, 4], from a `Teacher`'s output."""
    regions = pool_boxes(patches, boxes)
    return torch.cat([regions, cls_token[:, None].float().expand_as(regions)], dim=2)


def teacher_architecture(cfg: CfgNode) -> dict[str, Any]:
    try:
        return plain_architecture(json.loads(cfg.MODEL.TEACHER.ARCHITECTURE))
    except (ValueError, AttributeError) as error:
        raise UserError(
            "MODEL.TEACHER.ARCHITECTURE is not filled in. Leave it out, and build the model "
            "through DetrTrainer or SimCLRTrainer, which read it from MODEL.TEACHER.WEIGHTS."
        ) from error


def plain_architecture(hub_config: dict[str, Any]) -> dict[str, Any]:
    """What it takes to build the model, out of its `config.json`."""
    if (kind := hub_config.get("model_type")) not in list(_MODELS):
        raise UserError(f"A teacher's model_type must be {' or '.join(_MODELS)}, not {kind}.")
    return {key: hub_config[key] for key in _SETTINGS if key in hub_config}


def transformers_model(architecture: dict[str, Any]) -> tuple[Any, Any]:
    """The model's class and its config."""
    import transformers  # slow, and most commands need none of it

    settings = plain_architecture(architecture)
    model_class = getattr(transformers, _MODELS[settings.pop("model_type")])
    return model_class, model_class.config_class(**settings)
