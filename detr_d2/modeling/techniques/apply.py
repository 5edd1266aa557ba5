"""The changes to a model's layers: those that the config switches on, and those for speed."""

import torch
from detectron2.config import CfgNode
from torch import nn

from detr_d2.modeling.folding import fold_frozen_norms
from detr_d2.modeling.narrow_convolutions import unstride_narrow_convolutions
from detr_d2.modeling.techniques.feature_erasing import erase_features
from detr_d2.modeling.techniques.small_pools import limit_pool_kernels


def apply_techniques(model: nn.Module, cfg: CfgNode) -> None:
    fold_frozen_norms(model)
    unstride_narrow_convolutions(model)
    if cfg.MODEL.MAX_POOL_KERNEL:
        limit_pool_kernels(model, cfg.MODEL.MAX_POOL_KERNEL)
    if cfg.MODEL.FEATURE_ERASING.PROB:
        erase_features(model, cfg.MODEL.FEATURE_ERASING.PROB, cfg.MODEL.FEATURE_ERASING.SIZE)
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
