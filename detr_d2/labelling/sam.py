"""Segment Anything, prompted with boxes."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torchvision.transforms.functional import normalize, to_tensor
from transformers import SamConfig, SamModel
from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from detr_d2.checkpoint.teacher import from_pretrained, read_hub_config
from detr_d2.data import masks
from detr_d2.device import choose_dtype, tune_cpu
from detr_d2.errors import UserError
from detr_d2.modeling.mask_upsampling import upsample_dense

_MASK_STRIDE = 4
_BOXES_A_PASS = 16
_SMALL = 1 / 40  # of the photo's long side; SAM's masks have about six cells across such a box


class Sam:
    def __init__(self, weights: str, device: torch.device) -> None:
        hub_config = read_hub_config(weights)
        if (kind := hub_config.get("model_type")) != "sam":
            raise UserError(f"The model_type of {weights} is {kind}, not sam. Give another --sam.")
        tune_cpu()
        parts = ("vision_config", "prompt_encoder_config", "mask_decoder_config")
        config = SamConfig.from_dict({part: _numbers(hub_config.get(part) or {}) for part in parts})
        self.model = from_pretrained(SamModel, config, weights, "--sam").to(device).eval()
        self.device, self.dtype = device, choose_dtype("auto", device)
        # Nearly all the work is the encoder's. The boxes' coordinates need fp32.
        self.model.vision_encoder.to(self.dtype)
        self.side: int = self.model.config.vision_config.image_size

    def segment(self, rgb: np.ndarray, boxes: np.ndarray) -> list[masks.Rle]:
        """A mask for each of the corner boxes [N, 4], which ends where its box does."""
        height, width = rgb.shape[:2]
        cells = np.hstack([np.floor(boxes[:, :2]), np.ceil(boxes[:, 2:])]).astype(int)
        rles = {}
        for (left, top, right, bottom), members in windows(cells, height, width, self.side):
            origin = (left, top, left, top)
            found = self._masks(rgb[top:bottom, left:right], boxes[members] - origin)
            for index, mask in zip(members, found, strict=True):
                x0, y0, x1, y1 = cells[index] - origin
                patch = mask[y0:y1, x0:x1]
                rles[index] = masks.encode_patch(patch, left + x0, top + y0, height, width)
        return [rles[index] for index in range(len(boxes))]

    @torch.no_grad()
    def _masks(self, rgb: np.ndarray, boxes: np.ndarray) -> Iterator[np.ndarray]:
        """Bool [H, W] for each box, all from one encoding."""
        size = np.array(rgb.shape[1::-1])
        # Whole cells of the mask, so that the padding can be cut off exactly.
        cells = np.maximum(1, size * self.side / size.max() / _MASK_STRIDE).round().astype(int)
        width, height = (cells * _MASK_STRIDE).tolist()
        resized = Image.fromarray(rgb).resize((width, height), Image.Resampling.BILINEAR)
        pixels = normalize(to_tensor(resized), IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)[None]
        pixels = F.pad(pixels, (0, self.side - width, 0, self.side - height))
        embeddings = self.model.get_image_embeddings(pixels.to(self.device, self.dtype)).float()

        prompts = torch.from_numpy(boxes * np.tile((width, height) / size, 2)).float()
        for chunk in prompts.to(self.device).split(_BOXES_A_PASS):
            output = self.model(
                image_embeddings=embeddings, input_boxes=chunk[None], multimask_output=False
            )
            for logits in output.pred_masks[0, :, :, : cells[1], : cells[0]]:  # [1, h, w]
                yield upsample_dense(logits, rgb.shape[:2], 0.5)[0].cpu().numpy()


def windows(
    boxes: np.ndarray, height: int, width: int, side: int
) -> Iterator[tuple[list[int], np.ndarray]]:
    """The parts of a photo to encode, as corners, each with the indices of its boxes [N, 4].

    It is the whole photo, but for boxes that shrinking it to `side` would leave without detail.
    """
    longest = max(height, width)
    is_small = (boxes[:, 2:] - boxes[:, :2]).max(1) < _SMALL * longest
    is_small &= longest > 1.5 * side
    if not is_small.all():
        yield [0, 0, width, height], np.flatnonzero(~is_small)
    # Tiles overlap by more than a small box, so the one at its first corner holds all of it.
    tile = max(side, longest // 8)
    stride = tile - int(_SMALL * longest) - 1
    last_start = np.maximum(0, np.array([width, height]) - tile)
    starts = np.minimum(boxes[:, :2] // stride * stride, last_start)
    for left, top in np.unique(starts[is_small], axis=0).tolist():
        members = np.flatnonzero(is_small & (starts == (left, top)).all(1))
        yield [left, top, min(left + tile, width), min(top + tile, height)], members


def _numbers(settings: dict[str, Any]) -> dict[str, Any]:
    """transformers can fetch and run code on the word of a text, and the shapes need none."""
    return {
        key: value
        for key, value in settings.items()
        if all(isinstance(one, int | float) for one in np.ravel(np.array(value, object)))
    }
