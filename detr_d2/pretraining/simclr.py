"""The `SimCLR` meta-architecture: Detectron2's ResNet under Lightly's head and loss.

With a teacher, the two sides of NT-Xent are one view and the teacher's features for it.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, Backbone, build_backbone
from detectron2.utils import comm
from torch import Tensor, nn

from detr_d2.device import send
from detr_d2.errors import UserError
from detr_d2.modeling.heads.region_projection import LEVELS, pool_levels
from detr_d2.modeling.narrow_convolutions import unstride_narrow_convolutions
from detr_d2.modeling.normalize import Normalize
from detr_d2.modeling.step_context import get_step_context
from detr_d2.pretraining.distillation import Distillation
from detr_d2.pretraining.views import Views

_DRIFT_EVERY = 4  # with a teacher, drift is measured on one view in this many, to save time


@META_ARCH_REGISTRY.register()
class SimCLR(nn.Module):
    @configurable
    def __init__(
        self,
        *,
        views: Views,
        normalize: Normalize,
        bgr: bool,
        backbone: Backbone,
        head: nn.Module | None,
        distillation: Distillation | None,
        criterion: nn.Module,
        ntxent_weight: float,
        distill_weight: float,
        drift_weight: float,
        drift_dim: int,
    ) -> None:
        super().__init__()
        self.views, self.normalize, self.bgr = views, normalize, bgr
        self.backbone, self.head, self.criterion = backbone, head, criterion
        self.distillation, self.distill_weight = distillation, distill_weight
        self.ntxent_weight, self.drift_weight = ntxent_weight, drift_weight
        # The loader fills it with the same starting weights, and nothing moves them.
        self.anchor = copy.deepcopy(backbone).requires_grad_(False) if drift_weight else None
        # DETR's `input_proj`, likewise. What it does not read of res5 is free to change.
        self.drift_proj: nn.Module = nn.Identity()
        if drift_dim:
            channels = backbone.output_shape()["res5"].channels
            self.drift_proj = nn.Conv2d(channels, drift_dim, 1, bias=False).requires_grad_(False)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, object]:
        # Lightly brings in PyTorch Lightning, which detection need not wait for.
        from lightly.loss import NTXentLoss
        from lightly.models.modules import SimCLRProjectionHead

        settings, backbone = cfg.SIMCLR, _build_bottom_up(cfg)
        channels = [backbone.output_shape()[name].channels for name in LEVELS]
        head = distillation = None
        if cfg.MODEL.TEACHER.WEIGHTS:
            distillation = Distillation(cfg, channels)
        else:
            head = SimCLRProjectionHead(channels[0], settings.HIDDEN_DIM, settings.OUTPUT_DIM)
        return {
            "views": Views(
                settings.INPUT_SIZE,
                settings.MIN_SCALE,
                settings.COLOR_STRENGTH,
                settings.GRAY_PROB,
                settings.BLUR_PROB,
            ),
            "normalize": Normalize(cfg.MODEL.PIXEL_MEAN, cfg.MODEL.PIXEL_STD),
            "bgr": cfg.INPUT.FORMAT == "BGR",
            "backbone": backbone,
            "head": head,
            "distillation": distillation,
            "criterion": NTXentLoss(
                settings.TEMPERATURE, gather_distributed=comm.get_world_size() > 1
            ),
            "ntxent_weight": settings.NTXENT_WEIGHT,
            "distill_weight": settings.DISTILL_WEIGHT,
            "drift_weight": settings.DRIFT_WEIGHT,
            "drift_dim": settings.DRIFT_DIM,
        }

    @property
    def device(self) -> torch.device:
        return self.normalize.mean.device

    def forward(self, samples: Sequence[dict[str, Any]]) -> dict[str, Tensor]:
        batch, scalars, losses = samples[0], get_step_context().scalars, {}
        pixels = self._pixels(self.make_views(batch, 1 if self.distillation else 2))
        features = self.backbone(pixels)
        if self.distillation is not None:
            student = self.distillation([features[name] for name in LEVELS])  # [B, R, 2D]
            teacher = self._targets(batch)
            error = F.mse_loss(student, teacher)
            losses["loss_distill"] = self.distill_weight * error
            scalars["teacher_r2"] = 1 - error.detach()  # the targets have unit variance
            embeddings = torch.cat([student[:, 0], teacher[:, 0]])
        else:
            assert self.head is not None
            embeddings = self.head(features["res5"].mean((2, 3))).float()
        with torch.autocast(self.device.type, enabled=False):
            losses["loss_ntxent"] = self.ntxent_weight * self.criterion(*embeddings.chunk(2))
            scalars.update(_diagnose(embeddings))
        if self.anchor is not None:
            every = _DRIFT_EVERY if self.distillation else 1
            start = self.drift_proj(self.anchor(pixels[::every])["res5"]).float()
            now = self.drift_proj(features["res5"][::every]).float()
            drift = F.mse_loss(now, start) / start.square().mean()
            losses["loss_drift"] = self.drift_weight * drift
        return losses

    def pooled_with_targets(self, batch: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
        """The arguments of `Distillation.solve`, for one batch."""
        assert self.distillation is not None
        features = self.backbone(self._pixels(self.make_views(batch, 1)))
        levels = [features[name] for name in LEVELS]
        regions = self.distillation.regions.expand(len(levels[0]), -1, -1)
        return *pool_levels(levels, regions), self._targets(batch)

    def make_views(self, batch: dict[str, Any], count: int = 2) -> Tensor:
        """[count x B, 3, size, size] in RGB: all first views, then all second views."""
        squares, aspects, draws = self._on_device(batch)
        with torch.autocast(self.device.type, enabled=False):
            return torch.cat([self.views(squares, aspects, one_view) for one_view in draws[:count]])

    def embed(self, images: Tensor) -> Tensor:
        """RGB [B, 3, H, W] from 0 to 255 -> the backbone's pooled features at unit length."""
        return F.normalize(self.backbone(self._pixels(images))["res5"].mean((2, 3)).float(), dim=1)

    def _targets(self, batch: dict[str, Any]) -> Tensor:
        assert self.distillation is not None
        squares, aspects, draws = self._on_device(batch)
        crops = self.views.crops(aspects, draws[0])
        return self.distillation.targets(squares, batch["file_name"], crops)

    def _on_device(self, batch: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
        squares, aspects, draws = (
            send(batch[key], self.device) for key in ("squares", "aspects", "draws")
        )
        return squares.permute(0, 3, 1, 2).float(), aspects, draws

    def _pixels(self, rgb: Tensor) -> Tensor:
        pixels = self.normalize(rgb.flip(1) if self.bgr else rgb)
        return pixels.contiguous(memory_format=torch.channels_last)


def _build_bottom_up(cfg: CfgNode) -> Backbone:
    cfg = cfg.clone()
    cfg.defrost()
    cfg.MODEL.RESNETS.OUT_FEATURES = ["res2", "res3", "res4", "res5"]
    backbone = build_backbone(cfg)
    backbone = getattr(backbone, "bottom_up", backbone)
    if "res5" not in backbone.output_shape():
        raise UserError(f"SimCLR needs a ResNet, and {cfg.MODEL.BACKBONE.NAME} has no res5.")
    unstride_narrow_convolutions(backbone)  # Detectron2's own `build_model` would leave them
    return backbone


@torch.no_grad()
def _diagnose(embeddings: Tensor) -> dict[str, Tensor]:
    """The share of views nearest to their twin, and a spread from 0 (collapsed) to 1 (even)."""
    unit = F.normalize(embeddings, dim=1)
    nearest = (unit @ unit.T).fill_diagonal_(-2).argmax(1)
    twins = torch.arange(len(unit), device=unit.device).roll(len(unit) // 2)
    return {
        "view_accuracy": (nearest == twins).float().mean(),
        "embedding_spread": unit.std(0).mean() * unit.shape[1] ** 0.5,
    }
