"""int8 for an exported model, calibrated on the user's images."""

import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from onnxruntime import quantization
from torchvision.ops import box_iou

from detr_d2.data.dataset_mapper import to_tensor
from detr_d2.errors import UserError
from detr_d2.inference.close_up import close_up
from detr_d2.inference.predictor import Predictor

CALIBRATION_IMAGES, CHECK_IMAGES = 32, 8
CALIBRATION_SIDE = 512
TILES_TRIED = 8  # of a photo, to find one with objects in it


class _CalibrationImages(quantization.CalibrationDataReader):
    def __init__(self, images: Iterator[np.ndarray]) -> None:
        self.images = images

    def get_next(self) -> dict[str, np.ndarray] | None:
        image = next(self.images, None)
        if image is None:
            return None
        # Calibration holds every activation at once: gigabytes for a whole image.
        top, left = (max(0, side - CALIBRATION_SIDE) // 2 for side in image.shape[:2])
        return {"images": image[None, top : top + CALIBRATION_SIDE, left : left + CALIBRATION_SIDE]}


def quantise(path: Path, predictor: Predictor, photos: list[str], symmetric: bool) -> Path:
    """The ResNets and the transformer's linear layers. Attention and the heads stay in fp32."""
    options: dict[str, object] = {"OpTypesToExcludeOutputQuantization": ["MatMul"]}
    if symmetric:  # all that TensorRT takes
        options |= {"ActivationSymmetric": True, "QuantizeBias": False}
    kinds = quantization.QuantType
    result = path.with_name("int8.onnx")
    logging.disable(logging.WARNING)  # the quantiser gives advice through the root logger
    try:
        quantization.quantize_static(
            path,
            result,
            _CalibrationImages(_resized(predictor, photos, CALIBRATION_IMAGES)),
            op_types_to_quantize=["Conv", "Add", "Relu", "MaxPool", "MatMul"],
            nodes_to_quantize=_heavy_nodes(onnx.load(path)),
            per_channel=True,
            reduce_range=not symmetric,  # without VNNI, sums of full 8-bit products saturate
            activation_type=kinds.QInt8 if symmetric else kinds.QUInt8,
            weight_type=kinds.QInt8,
            extra_options=options,
        )
    finally:
        logging.disable(logging.NOTSET)
    return result


def open_exact_session(path: Path) -> onnxruntime.InferenceSession:
    """It sums 8-bit products as TensorRT does. By default they saturate on a CPU without VNNI."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def check_quantised(path: Path, predictor: Predictor, photos: list[str]) -> str:
    session = open_exact_session(path)
    kept = total = 0
    for image in _resized(predictor, photos[::-1], CHECK_IMAGES):
        expected = predictor.run([{"image": to_tensor(predictor.cfg, image)}])[0]["instances"]
        outputs = session.run(["scores", "labels", "boxes"], {"images": image[None]})
        scores, labels, boxes = (torch.from_numpy(values[0]) for values in outputs)
        overlaps = box_iou(expected.pred_boxes.tensor, boxes) > 0.5  # [expected, Q]
        is_same_class = expected.pred_classes[:, None] == labels
        is_confident = scores > predictor.threshold / 2
        kept += int((overlaps & is_same_class & is_confident).any(1).sum())
        total += len(expected)
    verdict = f"In int8 it still finds {kept} of the {total} objects that it finds in fp32"
    if kept < 0.7 * total:
        raise UserError(f"{verdict}; not saved. Calibrate on other images, or leave out --int8.")
    return f"{verdict}."


def _resized(predictor: Predictor, photos: list[str], most: int) -> Iterator[np.ndarray]:
    for index in np.linspace(0, len(photos) - 1, min(most, len(photos))).astype(int):
        sample, _ = close_up(predictor, predictor.read(photos[index]), most=TILES_TRIED)
        pixels = sample["image"].permute(1, 2, 0)
        yield (pixels if predictor.cfg.INPUT.FORMAT == "RGB" else pixels.flip(2)).numpy()


def _heavy_nodes(model: onnx.ModelProto) -> list[str]:
    weights = {tensor.name for tensor in model.graph.initializer}

    def is_heavy(node: onnx.NodeProto) -> bool:
        scope = next((entry.value for entry in node.metadata_props if entry.key == "namespace"), "")
        if "/network.transformer" in scope:
            return node.op_type == "MatMul" and node.input[1] in weights
        return "/network.backbone" in scope or "/network.projection.resnet" in scope

    return [node.name for node in model.graph.node if is_heavy(node)]
