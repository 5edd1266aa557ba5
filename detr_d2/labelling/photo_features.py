"""The teacher's view of whole photos."""

import json
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from detr_d2.checkpoint.teacher import load_teacher, read_architecture
from detr_d2.config.keys import default_config
from detr_d2.data.images import read_image
from detr_d2.device import autocast, choose_device, inference_batch, tune_cpu
from detr_d2.errors import UserError
from detr_d2.modeling.teacher import Teacher
from detr_d2.progress import tracked

_SIZE = 224


def open_teacher(weights: str, device: str) -> Teacher:
    tune_cpu()
    cfg = default_config()
    cfg.MODEL.DEVICE, cfg.INPUT.FORMAT, cfg.SOLVER.AMP.ENABLED = choose_device(device), "RGB", True
    cfg.MODEL.TEACHER.WEIGHTS, cfg.MODEL.TEACHER.INPUT_SIZE = weights, _SIZE
    try:
        cfg.MODEL.TEACHER.ARCHITECTURE = json.dumps(read_architecture(weights))
        return load_teacher(cfg)
    except UserError as error:
        raise UserError(f"The teacher, --teacher, cannot be used: {error}") from error


@torch.no_grad()
def teacher_tokens(teacher: Teacher, paths: Sequence[str]) -> Iterator[tuple[Tensor, Tensor]]:
    """Each photo's patch tokens [D, n, n] and CLS token [D], on the host."""
    device, side = teacher.vit.device, teacher.size

    def read(path: str) -> np.ndarray:
        photo = Image.fromarray(read_image(path, shrink_to=side))
        return np.asarray(photo.resize((side, side), Image.Resampling.BILINEAR))

    shown = tracked(paths, "Looking at photos", len(paths), "image")
    with ThreadPoolExecutor(4) as pool:
        for batch in batched(shown, inference_batch(device, side)):
            pixels = torch.from_numpy(np.stack(list(pool.map(read, batch)))).permute(0, 3, 1, 2)
            with autocast(device, teacher.vit.dtype):
                patches, cls_tokens = teacher(pixels.to(device))
            yield from zip(patches.cpu(), cls_tokens.cpu(), strict=True)


def photo_features(teacher: Teacher, paths: Sequence[str]) -> Tensor:
    """[N, D]."""
    features = torch.empty(len(paths), teacher.dim)
    for index, (_, cls_token) in enumerate(teacher_tokens(teacher, paths)):
        features[index] = cls_token
    return features
