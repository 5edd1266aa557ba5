"""The backbone learns to give, for regions of a view, what the teacher gives for them."""

from collections.abc import Sequence
from functools import cached_property

import torch
from detectron2.config import CfgNode
from torch import Tensor, nn

from detr_d2.checkpoint.teacher import load_teacher
from detr_d2.modeling.heads.region_classifier import halves_rms
from detr_d2.modeling.heads.region_projection import RegionProjection
from detr_d2.modeling.teacher import Teacher, embed_with_tokens, teacher_architecture

_REGION_RIDGE, _CONTEXT_RIDGE = 0.5, 2.0  # relative to the mean variance of the inputs


class TeacherTargets:
    """Not a module, so that the teacher stays out of checkpoints and of the moving average.

    The teacher sees whole photos, never views. On a CPU it costs more than the rest of a step, so
    there its tokens are kept for the later epochs.
    """

    def __init__(self, cfg: CfgNode) -> None:
        self.cfg = cfg
        self.cache: dict[str, tuple[Tensor, Tensor]] = {}

    @cached_property
    def teacher(self) -> Teacher:
        teacher = load_teacher(self.cfg)
        teacher.bgr = False  # photos are RGB, whatever the backbone takes
        return teacher

    @torch.no_grad()
    def __call__(self, photos: Tensor, file_names: Sequence[str], boxes: Tensor) -> Tensor:
        """RGB photos [B, 3, S, S] and normalized boxes [B, R, 4] -> embeddings [B, R, 2D]."""
        if photos.device.type != "cpu":
            patches, cls_token = self.teacher(photos)
        else:  # one by one, or a photo's tokens would depend on the batch that first held it
            tokens = map(self._cached, photos, file_names)
            patches, cls_token = map(torch.cat, zip(*tokens, strict=True))
        return embed_with_tokens(patches, cls_token, boxes)

    def _cached(self, photo: Tensor, file_name: str) -> tuple[Tensor, Tensor]:
        if file_name in self.cache:
            return self.cache[file_name]
        patches, cls_token = self.teacher(photo[None])
        if (len(self.cache) + 1) * patches.nbytes <= self.cfg.SIMCLR.CACHE_GB * 2**30:
            self.cache[file_name] = patches, cls_token
        return patches, cls_token


class Distillation(nn.Module):
    """The projection, and the teacher's standardised embeddings that it is to match."""

    regions: Tensor  # [R, 4], normalized boxes in a view; the first is all of it
    target_mean: Tensor
    target_std: Tensor

    def __init__(self, cfg: CfgNode, channels: Sequence[int]) -> None:
        super().__init__()
        dim = teacher_architecture(cfg)["hidden_size"]
        self.projection, self.teacher_targets = RegionProjection(channels, dim), TeacherTargets(cfg)
        regions = torch.cat([_grid(1, 1.0), _grid(3, 0.5), _grid(3, 0.25)])
        self.register_buffer("regions", regions, persistent=False)
        self.register_buffer("target_mean", torch.zeros(2 * dim))
        self.register_buffer("target_std", torch.ones(2 * dim))

    def forward(self, levels: Sequence[Tensor]) -> Tensor:
        """The views' res5 and res4 -> the student's embeddings [B, R, 2D]."""
        return self.projection(levels, self.regions.expand(len(levels[0]), -1, -1))

    def targets(self, photos: Tensor, file_names: Sequence[str], crops: Tensor) -> Tensor:
        """The teacher's embeddings [B, R, 2D], for views that show the `Views.crops` [B, 4]."""
        centres, sides = crops[:, None].chunk(2, dim=2)
        boxes = torch.cat(
            [centres + (self.regions[:, :2] - 0.5) * sides, self.regions[:, 2:] * sides.abs()], 2
        )
        embeddings = self.teacher_targets(photos, file_names, boxes)
        return (embeddings - self.target_mean) / self.target_std

    @torch.no_grad()
    def solve(self, regions: Tensor, context: Tensor, targets: Tensor) -> None:
        """Standardise the targets, and start the projection at its least-squares solution.

        regions [N, R, C] and context [N, 1, C] are from `pool_levels`; targets are [N, R, 2D].
        """
        raw = targets.float() * self.target_std + self.target_mean
        self.target_mean.copy_(raw.mean((0, 1)))
        self.target_std.copy_(halves_rms((raw - self.target_mean).flatten(0, 1)))
        of_regions, of_images = ((raw - self.target_mean) / self.target_std).chunk(2, dim=2)
        _ridge(self.projection.region, regions, of_regions, _REGION_RIDGE)
        _ridge(self.projection.context, context, of_images[:, :1], _CONTEXT_RIDGE)


def _grid(count: int, side: float) -> Tensor:
    """count x count boxes of one side, evenly spread: [count², 4]."""
    steps = (torch.arange(count) + 1) / (count + 1)
    centres = torch.cartesian_prod(steps, steps)
    return torch.cat([centres, torch.full_like(centres, side)], dim=1)


def _ridge(layer: nn.Linear, inputs: Tensor, outputs: Tensor, strength: float) -> None:
    inputs, outputs = inputs.flatten(0, 1).float(), outputs.flatten(0, 1)
    mean = inputs.mean(0)
    centred = inputs - mean
    gram = centred.T @ centred
    gram.diagonal().add_(strength * gram.diagonal().mean() + 1e-6)
    layer.weight.copy_(torch.linalg.solve(gram, centred.T @ outputs).T)
    layer.bias.copy_(outputs.mean(0) - layer.weight @ mean)
