"""Masks at a photo's size that take memory by their outline, not by their area."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from detr_d2.data.masks import Rle, decode, encode


class RleMasks:
    """A field of `Instances`, like Detectron2's `BitMasks`. It stays on the host.

    `rles` holds COCO's {"size": [H, W], "counts": str} for each mask. Indexing gives `RleMasks`;
    `dense(i)` and iterating give bool tensors [H, W], one at a time.
    """

    def __init__(self, rles: Iterable[Rle]) -> None:
        self.rles = list(rles)

    @classmethod
    def from_dense(cls, masks: Iterable[Tensor]) -> "RleMasks":
        return cls(encode(mask.cpu().numpy()) for mask in masks)

    @classmethod
    def cat(cls, parts: Sequence["RleMasks"]) -> "RleMasks":
        return cls(rle for part in parts for rle in part.rles)

    def dense(self, index: int) -> Tensor:
        return torch.from_numpy(decode(self.rles[index]).view(bool))

    def to(self, *args: Any, **kwargs: Any) -> "RleMasks":
        return self

    def __len__(self) -> int:
        return len(self.rles)

    def __getitem__(self, item: int | slice | list[int] | Tensor) -> "RleMasks":
        on_host = item.cpu() if isinstance(item, Tensor) else item
        chosen = torch.arange(len(self))[on_host].reshape(-1)
        return RleMasks(self.rles[index] for index in chosen.tolist())

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.dense, range(len(self)))

    def __repr__(self) -> str:
        return f"RleMasks(num_instances={len(self)})"
