"""Any detector's predictions, with tiles, a threshold for one call and masks as RLE.

The model is called as usual, so its hooks and a subclass's `forward` take part.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from itertools import batched
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from detectron2.modeling import GeneralizedRCNN, PanopticFPN
from detectron2.structures import Boxes, Instances, ROIMasks
from torch import Tensor, nn

from detr_d2.device import batch_for_testing
from detr_d2.modeling.batch import Sample
from detr_d2.modeling.mask_upsampling import paste_rle
from detr_d2.modeling.network import holds_detr
from detr_d2.modeling.rle_masks import RleMasks
from detr_d2.modeling.tile_merge import PIECE_SCORE, merge_tiles
from detr_d2.progress import tracked

_FAINTEST_IN_TILES = 0.02  # below it are most queries of every tile, and next to no objects


class InferenceOptions(NamedTuple):
    rle_masks: bool = False
    threshold: float | None = None
    on_host: bool = False  # `Detr` then leaves its outputs on the CPU


_CURRENT: ContextVar[InferenceOptions | None] = ContextVar("inference_options", default=None)


def get_inference_options() -> InferenceOptions:
    """What `run_inference` asks of the model that it is calling."""
    return _CURRENT.get() or InferenceOptions()


@torch.no_grad()
def run_inference(
    model: nn.Module,
    samples: Sequence[Sample],
    *,
    rle_masks: bool,
    threshold: float | None = None,
    show_progress: bool = False,
) -> list[dict[str, Any]]:
    """Detectron2's output dict for each sample, whatever else is in the batch.

    DETR's outputs are on the CPU.
    A sample that has `tiles` gets their detections, merged, in the coordinates of the whole photo.

    Args:
        model: a `Detr` or a stock detector, in eval mode.
        rle_masks: give `pred_masks` as `RleMasks` and leave out `sem_seg`, so that memory does not
            grow with the photo's pixels times its objects.
        threshold: the lowest score of instances and panoptic segments, in place of the model's.
        show_progress: through each photo's tiles.
    """
    plain = [sample for sample in samples if "tiles" not in sample]
    plain_outputs = iter(_run_batch(model, plain, rle_masks, threshold) if plain else ())
    return [
        _run_tiled(model, sample, rle_masks, threshold, show_progress)
        if "tiles" in sample
        else next(plain_outputs)
        for sample in samples
    ]


def _run_tiled(
    model: nn.Module, sample: Sample, rle_masks: bool, threshold: float | None, show_progress: bool
) -> dict[str, Any]:
    photo, size = sample["tiles"], (sample["height"], sample["width"])
    cfg, tiles = photo.cfg, photo.tiles
    threshold = cfg.MODEL.DETR.SCORE_THRESHOLD if threshold is None else threshold
    # A piece of a cut object counts from a score of its own, whatever the threshold.
    lowest = max(_FAINTEST_IN_TILES, min(threshold, PIECE_SCORE))

    def detect(samples: Sequence[Sample]) -> list[Instances]:
        return [one["instances"].to("cpu") for one in _run_batch(model, samples, True, lowest)]

    batch_size = batch_for_testing(cfg)
    shown = tracked(tiles, "Tiles", len(tiles), "tile") if show_progress else tiles
    batches = batched(map(photo.sample, shown), batch_size)
    by_tile = [found for batch in batches for found in detect(batch)]
    whole = detect([sample])[0] if cfg.INPUT.TILES.WHOLE_IMAGES else None
    nms = cfg.TEST.CENTER_NMS
    nms_limits = (nms.IOU, nms.DISTANCE) if nms.ENABLED else ()
    merged = merge_tiles(by_tile, tiles, whole, size, *nms_limits)
    merged = merged[merged.scores >= threshold]
    if merged.has("pred_masks") and not rle_masks:
        merged.pred_masks = _decoded(merged.pred_masks, size)
    return {"instances": merged}


def _decoded(masks: RleMasks, size: tuple[int, int]) -> Tensor:
    dense = torch.empty(len(masks), *size, dtype=torch.bool)
    for slot, mask in zip(dense, masks, strict=True):
        slot.copy_(mask)
    return dense


def _run_batch(
    model: nn.Module, samples: Sequence[Sample], rle_masks: bool, threshold: float | None
) -> list[dict[str, Any]]:
    # A stock detector would pad a batch.
    is_detr = holds_detr(model)
    batches = [samples] if is_detr else [[sample] for sample in samples]
    with _applied(model, InferenceOptions(rle_masks, threshold, on_host=True), is_detr):
        outputs = [output for batch in batches for output in model(batch)]
    if rle_masks:
        for output in outputs:
            output.pop("sem_seg", None)
            instances = output["instances"]
            if isinstance(getattr(instances, "pred_masks", None), Tensor):
                instances.pred_masks = RleMasks.from_dense(instances.pred_masks)
    return outputs


@contextmanager
def _applied(model: nn.Module, options: InferenceOptions, is_detr: bool) -> Iterator[None]:
    """`Detr` reads the options itself. Stock models are changed for the duration."""
    with ExitStack() as undo:
        undo.callback(_CURRENT.reset, _CURRENT.set(options))
        module: Any
        for module in () if is_detr else model.modules():
            if options.threshold is not None and hasattr(module, "test_score_thresh"):
                undo.callback(setattr, module, "test_score_thresh", module.test_score_thresh)
                module.test_score_thresh = options.threshold
            # PanopticFPN goes on to compute with its dense masks.
            is_rcnn = isinstance(module, GeneralizedRCNN) and not isinstance(module, PanopticFPN)
            if options.rle_masks and is_rcnn:
                undo.enter_context(module.roi_heads.register_forward_hook(_paste_as_rle))
        yield


def _paste_as_rle(roi_heads: nn.Module, inputs: Any, outputs: tuple[list[Instances], Any]) -> None:
    for instances in outputs[0]:
        if isinstance(getattr(instances, "pred_masks", None), Tensor):
            instances.pred_masks = _RlePastedMasks(instances.pred_masks[:, 0])


class _RlePastedMasks(ROIMasks):
    """`detector_postprocess` sets `pred_masks` to the `tensor` of what `to_bitmasks` returns."""

    def __getitem__(self, item: Any) -> "_RlePastedMasks":
        return _RlePastedMasks(self.tensor[item])

    def to_bitmasks(
        self, boxes: Boxes, height: int, width: int, threshold: float = 0.5
    ) -> SimpleNamespace:
        masks = paste_rle(self.tensor, boxes.tensor, (height, width), threshold)
        return SimpleNamespace(tensor=masks)
