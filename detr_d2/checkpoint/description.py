"""What our checkpoints say about themselves, in plain values."""

import base64
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from numpy.lib.recfunctions import require_fields

from detr_d2.checkpoint import format1
from detr_d2.config.loading import flatten
from detr_d2.data.datasets.records import Category
from detr_d2.data.fingerprints import COARSE_FIELDS, DETAIL_FIELDS, NO_IMAGES, STORED_FINGERPRINT
from detr_d2.errors import UserError
from detr_d2.modeling.operating_point import OperatingPoint

KEY = "detr_d2"
FORMAT_VERSION = 2

# Two files can differ in these while every tensor fits.
CONVENTIONS = ("INPUT.FORMAT", "MODEL.PIXEL_MEAN", "MODEL.PIXEL_STD", "MODEL.RESNETS.STRIDE_IN_1X1")
_OF_THE_MODEL = """MODEL. SIMCLR. INPUT.FORMAT INPUT.PIXEL_RANGE INPUT.MIN_SIZE_TEST
    INPUT.MAX_SIZE_TEST INPUT.TILES. TEST.CENTER_NMS. TEST.DETECTIONS_PER_IMAGE TEST.PRECISION
    DATASETS.KEEP_CLASSES DATASETS.RENAME_CLASSES""".split()
_OF_THE_RUN = (
    "MODEL.DEVICE",
    "MODEL.COMPILE",
    "MODEL.CUDA_GRAPHS",
    "MODEL.WEIGHTS",
    "MODEL.BASE_WEIGHTS",
    "MODEL.TEACHER.WEIGHTS",
    "MODEL.DETR.FROZEN_WEIGHTS",
    "MODEL.DETR.PRUNE_WEIGHTS",
    "MODEL.FEATURE_ERASING.",
)


def plain_config(cfg: CfgNode) -> dict[str, Any]:
    """Dotted keys with JSON's types, which `torch.load` accepts."""
    return json.loads(json.dumps(dict(flatten(cfg)), default=str))


def upgraded(description: dict[str, Any], name: str) -> dict[str, Any]:
    """A description of any released format, in the current one."""
    if description["format_version"] > FORMAT_VERSION:
        raise UserError(f"{name} was written by a newer detr-d2. Upgrade to open it.")
    if description["format_version"] == 1:
        config = {"INPUT.PIXEL_RANGE": format1.PIXEL_RANGE} | description["config"]
        return description | {"config": config, "seen_images": ""}
    return description | {"data_digest": None}


def seen_images(description: dict[str, Any]) -> np.ndarray:
    """The fingerprints of the images that a model, or any that it started from, was trained on."""
    coarse = np.frombuffer(base64.b64decode(description.get("seen_images", "")), COARSE_FIELDS)
    images = require_fields(coarse, STORED_FINGERPRINT)
    if encoded := description.get("seen_image_details"):
        details = np.frombuffer(base64.b64decode(encoded), DETAIL_FIELDS)
        images[list(DETAIL_FIELDS.names or ())] = details
    return images


def describe(
    cfg: CfgNode,
    classes: Sequence[Category],
    operating_point: OperatingPoint | None = None,
    seen: np.ndarray = NO_IMAGES,
) -> dict[str, Any]:
    settings = {
        key: value
        for key, value in plain_config(cfg).items()
        if key.startswith(tuple(_OF_THE_MODEL)) and not key.startswith(_OF_THE_RUN)
    }
    if settings["TEST.PRECISION"] != "fp32":  # other hardware may have to emulate this format
        settings["TEST.PRECISION"] = "auto"
    return {
        "format_version": FORMAT_VERSION,
        "config": settings,
        "classes": [category._asdict() for category in classes],
        **(operating_point or OperatingPoint()).as_dict(),
        "seen_images": _encode_fields(seen, COARSE_FIELDS),
        "seen_image_details": _encode_fields(seen, DETAIL_FIELDS),
    }


def _encode_fields(images: np.ndarray, fields: np.dtype) -> str:
    return base64.b64encode(require_fields(images, fields).tobytes()).decode()
