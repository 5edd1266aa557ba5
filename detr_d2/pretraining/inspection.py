"""Pictures that show, without labels, what SimCLR saw and what it learned."""

import os
from itertools import batched
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from detr_d2.data.images import thumbnail_uri
from detr_d2.data.samplers import SampleIndex
from detr_d2.pretraining.photos import PhotoLoader, stack_photos
from detr_d2.pretraining.simclr import SimCLR

GALLERY, EXAMPLES, NEIGHBOURS = 256, 8, 5


@torch.no_grad()
def inspect_backbone(model: SimCLR, photos: PhotoLoader) -> dict[str, Any]:
    """For some images: two views, and their nearest neighbours among a sample of the others."""
    model.eval()
    chosen = np.random.default_rng(0).permutation(len(photos.paths))[:GALLERY].tolist()
    samples = [photos.sample(SampleIndex(image, 0, image, 0)) for image in chosen]
    embeddings = []
    for group in batched(samples, 32):
        squares = stack_photos(list(group))[0]["squares"].to(model.device).permute(0, 3, 1, 2)
        embeddings.append(
            model.embed(F.interpolate(squares.float(), model.views.size, mode="area"))
        )
    features = torch.cat(embeddings)
    similarity = (features[:EXAMPLES] @ features.T).fill_diagonal_(-2)
    nearest = similarity.topk(min(NEIGHBOURS, len(samples) - 1)).indices.tolist()
    first, second = model.make_views(stack_photos(samples[:EXAMPLES])[0]).chunk(2)
    rows = [
        {
            "name": os.path.basename(samples[index]["file_name"]),
            "image": thumbnail_uri(samples[index]["square"], 128),
            "views": [_view_uri(first[index]), _view_uri(second[index])],
            "neighbours": [thumbnail_uri(samples[other]["square"], 128) for other in others],
        }
        for index, others in enumerate(nearest)
    ]
    return {"rows": rows}


def _view_uri(view: Tensor) -> str:
    return thumbnail_uri(view.permute(1, 2, 0).round().clamp(0, 255).byte().cpu().numpy(), 128)
