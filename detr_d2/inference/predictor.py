"""A checkpoint in, detections out."""

import os
from collections.abc import Iterable, Iterator
from typing import Any, overload

import numpy as np
import torch
from detectron2.structures import Instances
from PIL import Image

from detr_d2.checkpoint.loading import load_weights
from detr_d2.checkpoint.weights import read_weights
from detr_d2.data.dataset_mapper import inference_sample
from detr_d2.data.tile_grid import uses_tiles
from detr_d2.device import autocast, batch_for_testing, choose_dtype, tune_cpu
from detr_d2.errors import UserError
from detr_d2.inference.batching import batches
from detr_d2.inference.coco_results import class_indices, output_entries
from detr_d2.inference.sources import ChannelOrder, Picture, as_rgb, is_one_image, read_sources
from detr_d2.modeling.batch import Sample
from detr_d2.modeling.build import build_model
from detr_d2.modeling.calibration import Calibration
from detr_d2.modeling.duplicates import DuplicateLimits
from detr_d2.modeling.inference import run_inference
from detr_d2.modeling.meta_arch import Detr
from detr_d2.optimization.cuda_graphs import CudaGraphs
from detr_d2.recipe.prediction import default_threshold, resolve_for_prediction
from detr_d2.visualization.drawing import draw_entries

Output = dict[str, Any]


class Predictor:
    """Detects objects in a file, a PIL image, an array, a folder or a video, or in a list of them.

    Args:
        weights: a checkpoint's path, or `hf://owner/model`.
        threshold: the lowest score. By default, the one with the best F1 on validation, or 0.5.
            0 gives the ranking that evaluation scores, with duplicates below that threshold.
        size: the short side that images and tiles are resized to. By default, the model's own.
        tile: look at overlapping tiles of this side, in pixels of the original image; 0 is none.
            By default, those that the model was trained on, if any.
        center_nms: suppress boxes that overlap a better one and share its centre.
        one_per_object: drop a box that overlaps a better one, of whatever class, more than the
            labelled objects did. It is on by default, but for published weights and format 1.
        calibrated: give scores as validation calibrated them, if it did, or else raw ones.
        novelty_filter: let a model that has one doubt boxes unlike every labelled object.
        device: auto, cpu or cuda.
        precision: fp32, or auto, bf16 or fp16, which are faster and slightly less exact.
            By default, auto if the model was validated so, and fp32 for published weights.
        overrides: any other config keys, such as `{"MODEL.MASK_THRESHOLD": 0.4}`.
    """

    def __init__(
        self,
        weights: str | os.PathLike[str],
        *,
        threshold: float | None = None,
        size: int | None = None,
        tile: int | None = None,
        center_nms: bool = False,
        one_per_object: bool | None = None,
        calibrated: bool = True,
        novelty_filter: bool = True,
        device: str = "auto",
        precision: str | None = None,
        overrides: dict[str, Any] | None = None,
    ) -> None:
        tune_cpu()
        source = read_weights(os.fspath(weights))
        if source.facts.get("MODEL.META_ARCHITECTURE", "SimCLR") == "SimCLR":
            raise UserError(
                f"{source.name} is not a detector that describes itself. "
                "Give a DETR's weights, or a checkpoint that train_net.py wrote."
            )
        _check_threshold(threshold)
        if min(32 if side is None else side for side in (size, tile or None)) < 32:
            raise UserError("The size and the tile's side must be at least 32 pixels.")
        point = source.operating_point
        self.calibration = point.calibration if calibrated else Calibration()
        if one_per_object is not None:
            limits = point.duplicate_limits or DuplicateLimits()
            point = point._replace(duplicate_limits=limits if one_per_object else None)
        self.operating_point = point
        if threshold is None:
            threshold = self.calibration.of(default_threshold(source))
        self.threshold, lowest = threshold, self.calibration.raw(threshold)
        values: dict[str, Any] = {"MODEL.DEVICE": device}
        if precision:
            values["TEST.PRECISION"] = precision
        if not novelty_filter:
            values["MODEL.DETR.NOVELTY_FILTER"] = False
        if center_nms:
            values["TEST.CENTER_NMS.ENABLED"] = True
        if tile is not None:
            values["INPUT.TILES.SIDE"] = tile
        if tile:  # stuff has no edges to merge at, so tiles give things
            values["MODEL.PANOPTIC_ON"] = False
        resolved = resolve_for_prediction(source, lowest, size, values | (overrides or {}))
        self.cfg = cfg = resolved.cfg
        self.classes = resolved.data.classes
        self.class_names = [category.name for category in self.classes]
        self.tile = cfg.INPUT.TILES.SIDE if uses_tiles(cfg) else None
        self.device = torch.device(cfg.MODEL.DEVICE)
        self.batch_size = batch_for_testing(cfg)
        # The caller's random numbers are left alone. Cached kernels need versioned weights.
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            self.model = build_model(cfg)
        load_weights(self.model, [source], self.classes, complete=True)
        self.model.eval().requires_grad_(False)
        self.graphs = CudaGraphs(self.device, cfg.MODEL.CUDA_GRAPHS)

    @property
    def duplicate_limits(self) -> DuplicateLimits | None:
        return self.operating_point.duplicate_limits

    @overload
    def __call__(
        self,
        images: list[Any] | Iterator[Picture],
        channel_order: ChannelOrder | None = None,
        *,
        threshold: float | None = None,
    ) -> list[Output]: ...
    @overload
    def __call__(
        self,
        images: Picture,
        channel_order: ChannelOrder | None = None,
        *,
        threshold: float | None = None,
    ) -> Any: ...
    def __call__(
        self,
        images: Any,
        channel_order: ChannelOrder | None = None,
        *,
        threshold: float | None = None,
    ) -> Any:
        """Detectron2's output dict for one image; a list of them for several, a folder or a video.

        A colour array needs its `channel_order`: "BGR" from OpenCV, "RGB" from most else.
        """
        outputs = []
        for output in self.stream(images, channel_order, threshold=threshold):
            output.pop("image", None)  # a whole video's frames would not fit in memory
            outputs.append(output)
        return outputs[0] if is_one_image(images) else outputs

    def stream(
        self,
        images: Picture | Iterable[Picture],
        channel_order: ChannelOrder | None = None,
        *,
        threshold: float | None = None,
    ) -> Iterator[Output]:
        """One output an image or frame, holding only a batch of them at a time.

        The output of a file also has its `file_name`, and that of a video's frame its number
        `frame`, its time `seconds` and its RGB `image`.
        """
        _check_threshold(threshold)
        sources = read_sources(images, channel_order, self.cfg.INPUT.PIXEL_RANGE)
        for batch in batches(sources, self.batch_size, lambda source: source.rgb.size // 3):
            outputs = self.run([self.prepare(source.rgb) for source in batch], threshold=threshold)
            for source, output in zip(batch, outputs, strict=True):
                yield output | source.origin

    def draw(
        self,
        output: Output,
        image: Picture | None = None,
        channel_order: ChannelOrder | None = None,
    ) -> Image.Image:
        """The picture that `detr-d2 predict` would draw. Give the `image` unless it was a file."""
        if image is None:
            image = output.get("image") if "frame" in output else output.get("file_name")
            channel_order = "RGB"
        if image is None:
            raise UserError("This output does not hold its image. Call draw(output, image).")
        rgb, entries = self.read(image, channel_order), output_entries(output, self.classes)
        if rgb.shape[:2] != tuple(output["instances"].image_size):
            raise UserError("The image to draw on has another size than the one that was seen.")
        return draw_entries(rgb, entries, class_indices(entries, self.classes))

    def read(self, image: Picture, channel_order: ChannelOrder | None = None) -> np.ndarray:
        """The pixels that the model is given, before resizing: upright RGB, uint8 [H, W, 3]."""
        return as_rgb(image, channel_order, self.cfg.INPUT.PIXEL_RANGE)

    def prepare(self, rgb: np.ndarray) -> Sample:
        """The work before the model. It is safe to call from other threads."""
        return inference_sample(self.cfg, rgb)

    def run(
        self,
        samples: list[Sample],
        *,
        threshold: float | None = None,
        rle_masks: bool = False,
        show_progress: bool = False,
    ) -> list[Output]:
        """The outputs for prepared samples. `RleMasks` take no memory by the photo's size."""
        lowest = threshold and self.calibration.raw(threshold)
        dtype = choose_dtype(self.cfg.TEST.PRECISION, self.device)
        with autocast(self.device, dtype), self.graphs.activate():
            outputs = run_inference(
                self.model,
                samples,
                rle_masks=rle_masks,
                threshold=lowest,
                show_progress=show_progress,
            )
        for output in outputs:
            output["instances"] = self._for_users(output["instances"], threshold)
        return outputs

    def detr(self, purpose: str) -> Detr:
        if not isinstance(self.model, Detr):
            raise UserError(f"{purpose} is for DETR, and this is a {type(self.model).__name__}.")
        return self.model

    def _for_users(self, found: Instances, threshold: float | None) -> Instances:
        """Calibrated scores, and no duplicates or, in the whole ranking, demoted ones."""
        is_whole_ranking = (self.threshold if threshold is None else threshold) == 0
        detections = found.pred_boxes.tensor, found.scores, found.pred_classes
        if self.duplicate_limits and is_whole_ranking:
            scores, order = self.operating_point.rank(*detections)
            found = found[order]
            found.scores = scores
        elif self.duplicate_limits:
            kept = self.duplicate_limits.keep(*detections)
            found = found[kept] if len(kept) < len(found) else found  # masks are large to copy
        found.scores = self.calibration(found.scores)
        return found


def _check_threshold(threshold: float | None) -> None:
    if not 0 <= (threshold or 0) <= 1:
        raise UserError(f"The threshold is a score from 0 to 1, not {threshold}.")
