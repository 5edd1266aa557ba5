"""Names for tensors that are the same in every model that has a place for them.

The backbone's ResNet loses its prefix (`stem.conv1.weight`), so that it fits DETR, SimCLR and stock
detectors alike. Any other backbone is under `backbone.`, and all else keeps its name.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

CLASS_HEAD, QUERIES = "network.class_embed.weight", "network.query_embed.weight"
REGION_HEAD = "network.region_head.weight"
PROJECTION = "network.projection."

_BACKBONES = ("network.backbone.", "backbone.")
_RESNET = re.compile(r"stem\.conv1\.|res[2-5]\.\d+\.")
_RESNET_BLOCK = re.compile(r"(|.*?\.)res[2-5]\.\d+\.conv\d\.")
_C4_HEAD = "roi_heads."  # holds res5 where the backbone ends at res4
_SIMCLR_COPY = "anchor."  # a frozen copy of the starting backbone
_COUNTERS = ("num_batches_tracked", "loss_normalizer")


def is_resnet(name: str) -> bool:
    """Whether a portable name is of the backbone's ResNet."""
    return _RESNET.match(name) is not None


def is_backbone(name: str) -> bool:
    return is_resnet(name) or name.startswith("backbone.")


def model_slots(state: Mapping[str, Any]) -> list[tuple[str, Tensor]]:
    """A model's tensors to fill, by portable name. SimCLR's copy has the backbone's names."""
    prefixes = [*_resnet_prefixes(state), _SIMCLR_COPY]
    return [
        (_portable_name(name, prefixes), tensor)
        for name, tensor in state.items()
        if isinstance(tensor, Tensor) and tensor.numel() and not name.endswith(_COUNTERS)
    ]


def portable_tensors(state: Mapping[str, Any]) -> dict[str, Tensor]:
    """A saved state dict's tensors, by portable name."""
    return dict(model_slots({k: v for k, v in state.items() if not _is_under(_SIMCLR_COPY, k)}))


def _resnet_prefixes(names: Collection[str]) -> list[str]:
    """Where the backbone's ResNet is. Of several, it is the first."""
    searched = [name for name in names if name.startswith(_BACKBONES)] or names
    prefixes = [match[1] for name in searched if (match := _RESNET_BLOCK.match(name))]
    if not prefixes:
        return []
    prefix = "" if "" in prefixes else prefixes[0]  # a foreign file's is bare once translated
    has_res5 = any(name.startswith(f"{prefix}res5.") for name in searched)
    return [prefix] if has_res5 else [prefix, _C4_HEAD]


def _portable_name(name: str, resnet_prefixes: list[str]) -> str:
    for prefix in resnet_prefixes:
        if _is_under(prefix, name):
            return name.removeprefix(prefix)
    return name.removeprefix("network.") if name.startswith(_BACKBONES) else name


def _is_under(resnet_prefix: str, name: str) -> bool:
    return name.startswith(resnet_prefix) and is_resnet(name.removeprefix(resnet_prefix))
