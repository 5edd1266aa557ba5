"""`detr-d2 export`: DETR as one ONNX file, checked against PyTorch before it is kept."""

import json
import logging
import warnings
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from detr_d2.data.scenes import draw_scene
from detr_d2.data.unlabeled import find_unlabeled
from detr_d2.errors import UserError
from detr_d2.files import replacing
from detr_d2.inference.predictor import Predictor
from detr_d2.modeling.folding import FoldedConv2d
from detr_d2.modeling.postprocessing import Detections, decode_detections

_OPSET = 18  # torch's default rises with its releases, ahead of what devices can run
_CHECK_SHAPES = [(1, 203, 317), (3, 260, 171)]  # batch, height, width; none is the traced one
_TOLERANCE = 5e-3  # on scores, on normalized boxes, and on mask probabilities


class Deployed(nn.Module):
    """uint8 RGB [B, H, W, 3] -> scores and labels [B, Q], corner boxes in pixels [B, Q, 4],
    and for a mask model probabilities [B, Q, H / 4, W / 4]. The best detection comes first.

    They are the predictor's at a threshold of 0, with duplicates below its default threshold.
    """

    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        model = predictor.detr("Export")
        self.network, self.class_terms = model.network, model.class_terms
        self.bgr = predictor.cfg.INPUT.FORMAT == "BGR"
        self.calibration, self.operating_point = predictor.calibration, predictor.operating_point
        self.is_thing = torch.tensor(model.is_thing)
        self.outputs = ["scores", "labels", "boxes"]
        if model.network.mask_head is not None:
            self.outputs.append("masks")

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        batch, height, width, _ = images.shape
        pixels = images.float().permute(0, 3, 1, 2)
        output = self.network(pixels.flip(1) if self.bgr else pixels)
        ranking = decode_detections(
            output.logits[-1], output.boxes[-1], self.class_terms, height, width
        )
        scores, labels, boxes, queries = self._for_users(ranking)
        if self.network.mask_head is None:
            return scores, labels, boxes
        image_indices = torch.arange(batch)[:, None].expand_as(queries).flatten()
        masks = self.network.mask_head(output.masks, image_indices, queries.flatten()).sigmoid()
        return scores, labels, boxes, masks.reshape(*queries.shape, *masks.shape[1:])

    def _for_users(self, ranking: Detections) -> Detections:
        scores, labels, boxes, queries = ranking
        if limits := self.operating_point.duplicate_limits:
            of_things = boxes * self.is_thing[labels][..., None]  # stuff's boxes overlap anything
            is_kept = limits.keep_mask(of_things, labels)
            scores = self.operating_point.demote_duplicates(scores, is_kept)
            scores, order = scores.topk(scores.shape[1])
            boxes = boxes.gather(1, order[..., None].expand_as(boxes))
            labels, queries = labels.gather(1, order), queries.gather(1, order)
        return Detections(self.calibration(scores), labels, boxes, queries)


def export_onnx(
    weights: str,
    output: Path,
    calibration: str | None = None,
    max_pool_kernel: int | None = None,
    symmetric: bool = False,
    one_per_object: bool | None = None,
) -> None:
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise UserError("Export needs more packages: pip install onnx onnxruntime onnxscript")
    import onnx

    from detr_d2.export.quantisation import check_quantised, quantise

    if output.suffix != ".onnx":
        raise UserError(f"--output must be a file name that ends in .onnx, not {output}.")
    if symmetric and not calibration:
        raise UserError("--symmetric is a kind of int8. Give --int8 IMAGES too.")
    photos = find_unlabeled([calibration])[0] if calibration else []
    overrides = {} if max_pool_kernel is None else {"MODEL.MAX_POOL_KERNEL": max_pool_kernel}
    predictor = Predictor(
        weights, device="cpu", precision="fp32", one_per_object=one_per_object, overrides=overrides
    )
    deployed = Deployed(predictor).eval()
    with TemporaryDirectory() as folder, replacing(output) as scratch:
        path = Path(folder, "model.onnx")
        _trace(deployed, path)
        print(f"Within {_compare(deployed, path):.1e} of PyTorch at other shapes.")
        if photos:
            path = quantise(path, predictor, photos, symmetric)
            print(check_quantised(path, predictor, photos))
        model = onnx.load(path)
        metadata = {key: json.dumps(value) for key, value in _metadata(predictor).items()}
        onnx.helper.set_model_props(model, metadata)
        for node in model.graph.node:
            del node.metadata_props[:]  # stack traces, with this machine's paths
        onnx.save(model, scratch)
    print(f"Wrote {output}.")


def _trace(deployed: Deployed, path: Path) -> None:
    for module in list(deployed.modules()):
        if isinstance(module, FoldedConv2d):
            module.bake()
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            deployed,
            (torch.zeros(2, 224, 288, 3, dtype=torch.uint8),),
            path,
            input_names=["images"],
            output_names=deployed.outputs,
            dynamic_shapes=[{0: "batch", 1: "height", 2: "width"}],
            opset_version=_OPSET,
            external_data=False,
            verbose=False,
        )


@torch.no_grad()
def _compare(deployed: Deployed, path: Path) -> float:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    rng, worst = np.random.default_rng(0), 0.0
    for batch, height, width in _CHECK_SHAPES:
        images = np.stack([draw_scene(rng, height, width)[0] for _ in range(batch)])
        actual = map(torch.from_numpy, session.run(None, {"images": images}))
        expected = deployed(torch.from_numpy(images))
        side = max(height, width)
        for onnx_rows, torch_rows in zip(
            _as_rows(actual, side), _as_rows(expected, side), strict=True
        ):
            # Near ties may change places, and at the end of the ranking they may drop out.
            best_half = onnx_rows[: (len(onnx_rows) + 1) // 2]
            nearest = torch_rows[torch.cdist(best_half, torch_rows, p=torch.inf).argmin(1)]
            error = float((best_half - nearest).abs().max())
            if not error <= _TOLERANCE:  # NaN fails too
                raise UserError(f"The ONNX model differs from PyTorch by {error:.2g}; not saved.")
            worst = max(worst, error)
    return worst


def _as_rows(outputs: Iterable[Tensor], side: int) -> Tensor:
    """All that is said of each detection: [B, Q, values]. Scores stand in for the labels, as near
    ties between classes may fall either way."""
    scores, _, boxes, *masks = outputs
    return torch.cat([scores[..., None], boxes / side, *(m.flatten(2) for m in masks)], dim=2)


def _metadata(predictor: Predictor) -> dict[str, Any]:
    return {
        "class_names": predictor.class_names,
        "class_ids": [category.id for category in predictor.classes],
        "is_thing": [category.is_thing for category in predictor.classes],
        "threshold": predictor.threshold,
        "pixel_range": list(predictor.cfg.INPUT.PIXEL_RANGE),
        "short_side": predictor.cfg.INPUT.MIN_SIZE_TEST,
        "max_long_side": predictor.cfg.INPUT.MAX_SIZE_TEST,
        "tiles": predictor.tile and {k.lower(): v for k, v in predictor.cfg.INPUT.TILES.items()},
    }
