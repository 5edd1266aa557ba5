"""The `Detr` meta-architecture: Detectron2's samples in, losses or detections out."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from itertools import batched
from typing import Any, NamedTuple, Self

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.structures import Boxes, Instances
from detectron2.utils.logger import log_first_n
from torch import Tensor, nn

from detr_d2.device import send
from detr_d2.errors import UserError
from detr_d2.modeling.batch import (
    Sample,
    StepTotals,
    pad_images,
    pad_masks,
    pad_targets,
    sample_shape,
    to_host,
)
from detr_d2.modeling.class_metadata import read_is_thing
from detr_d2.modeling.class_terms import IouAwareTerms, SoftmaxTerms
from detr_d2.modeling.criterion import SetCriterion, mask_losses
from detr_d2.modeling.heads import box_refiner
from detr_d2.modeling.heads.crop_mask_head import CropMaskContext, CropMaskHead
from detr_d2.modeling.heads.query_head import QueryHead, add_query_heads
from detr_d2.modeling.inference import get_inference_options
from detr_d2.modeling.jitter import JitteredBoxes, jitter_boxes
from detr_d2.modeling.mask_upsampling import Size, masks_per_chunk, upsample_dense, upsample_rle
from detr_d2.modeling.matcher import HungarianMatcher, LossWeights
from detr_d2.modeling.network import DetrNetwork, NetworkOutput
from detr_d2.modeling.panoptic import merge_masks, semantic_map
from detr_d2.modeling.postprocessing import decode_detections
from detr_d2.modeling.step_context import get_step_context
from detr_d2.modeling.techniques.apply import apply_techniques
from detr_d2.modeling.techniques.center_nms import center_nms
from detr_d2.modeling.trainer_check import refuse_default_optimizer
from detr_d2.optimization.cuda_graphs import call_graphed

logger = logging.getLogger(__name__)

_MAX_GRAPHED_PIXELS = 2**21  # in prediction; a larger batch keeps a GPU busy without a graph
_NO_MASKS = (
    "Some objects have no `gt_masks`, and train only their boxes and classes. "
    "Detectron2's DatasetMapper reads masks only with MODEL.MASK_ON True."
)


class _Seen(NamedTuple):
    """One sample's place in a pass of the network."""

    output: NetworkOutput
    image: int
    input_size: Size
    output_size: Size

    def logits_and_boxes(self) -> tuple[Tensor, Tensor]:
        return self.output.logits[-1, self.image], self.output.boxes[-1, self.image]


@META_ARCH_REGISTRY.register()
class Detr(nn.Module):
    """Complete as Detectron2's `build_model` returns it, so stock loaders and evaluators fit."""

    @configurable
    def __init__(
        self,
        *,
        network: DetrNetwork,
        criterion: SetCriterion,
        is_thing: Sequence[bool],
        deep_supervision: bool,
        freeze_detector: bool,
        score_threshold: float,
        mask_threshold: float,
        panoptic_threshold: float | None,
        panoptic_min_area: int,
        nms_limits: tuple[float, float] | None,
    ) -> None:
        super().__init__()
        self.network, self.criterion = network, criterion
        self.class_terms, self.weights = criterion.class_terms, criterion.weights
        self.is_thing = list(is_thing)
        self.deep_supervision = deep_supervision and not freeze_detector
        self.freeze_detector = freeze_detector
        self.score_threshold, self.mask_threshold = score_threshold, mask_threshold
        self.panoptic_threshold, self.panoptic_min_area = panoptic_threshold, panoptic_min_area
        self.nms_limits = nms_limits  # the IoU and the distance of centre NMS
        if freeze_detector:
            for name, parameter in network.named_parameters():
                parameter.requires_grad_(name.startswith("mask_head."))

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, object]:
        refuse_default_optimizer()
        detr, nms = cfg.MODEL.DETR, cfg.TEST.CENTER_NMS
        network = DetrNetwork(cfg)
        add_query_heads(network, cfg)
        apply_techniques(network, cfg)
        is_softmax = detr.CLASS_LOSS == "softmax"
        class_terms = SoftmaxTerms(detr.NO_OBJECT_WEIGHT) if is_softmax else IouAwareTerms()
        weights = LossWeights(
            detr.CLASS_WEIGHT, detr.L1_WEIGHT, detr.GIOU_WEIGHT, detr.FOCAL_WEIGHT, detr.DICE_WEIGHT
        )
        matcher = HungarianMatcher(class_terms, weights, detr.CROWD_SIZE)
        return {
            "network": network,
            "criterion": SetCriterion(matcher, class_terms, weights),
            "is_thing": read_is_thing(cfg),
            "deep_supervision": detr.DEEP_SUPERVISION,
            "freeze_detector": bool(detr.FROZEN_WEIGHTS),
            "score_threshold": detr.SCORE_THRESHOLD,
            "mask_threshold": cfg.MODEL.MASK_THRESHOLD,
            "panoptic_threshold": detr.PANOPTIC_THRESHOLD if cfg.MODEL.PANOPTIC_ON else None,
            "panoptic_min_area": detr.PANOPTIC_MIN_AREA,
            "nms_limits": (nms.IOU, nms.DISTANCE) if nms.ENABLED else None,
        }

    @property
    def device(self) -> torch.device:
        return self.network.query_embed.weight.device

    @property
    def query_heads(self) -> list[QueryHead]:
        return [child for child in self.network.children() if isinstance(child, QueryHead)]

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Detectron2's MODEL.DEVICE is "cuda" by default, on a machine without it too."""
        if args and str(args[0]) == "cuda" and not torch.cuda.is_available():
            logger.warning("PyTorch finds no CUDA GPU, so the model stays on the CPU.")
            args = ("cpu", *args[1:])
        return super().to(*args, **kwargs)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.freeze_detector:
            self.network.eval()  # the mask head computes the same in both modes
        return self

    def forward(self, samples: Sequence[Sample]) -> dict[str, Tensor] | list[dict[str, Any]]:
        return self._losses(samples) if self.training else self._predict(samples)

    def _losses(self, samples: Sequence[Sample]) -> dict[str, Tensor]:
        step = get_step_context()
        totals = step.totals or StepTotals.of([sample_shape(s) for s in samples])
        images, padding = pad_images(samples, totals.canvas, self.device)
        targets = pad_targets(samples, len(self.is_thing), self.device)
        copies: Sequence[Tensor] = ()
        if self.network.box_refiner is not None and not self.freeze_detector:
            copies = jitter_boxes(samples, box_refiner.JITTER).to(self.device)
        output, refiner_loss = call_graphed(
            self.network, self._compute_outputs, images, padding, self.deep_supervision, *copies
        )
        with torch.autocast(self.device.type, enabled=False):
            loss = self.criterion(output.logits, output.boxes, targets, totals)
        losses = {"loss_ce": loss.classes[-1], "loss_bbox": loss.l1[-1], "loss_giou": loss.giou[-1]}
        if self.deep_supervision:
            losses["loss_aux"] = (loss.classes + loss.l1 + loss.giou)[:-1].sum()
        if refiner_loss is not None:
            losses["loss_refine"] = refiner_loss / totals.num_boxes
        losses |= self._mask_losses(output, loss.images, loss.queries[-1], samples, totals)
        for head in self.query_heads:
            losses |= head.losses(output, loss.images, loss.queries[-1], samples)
        step.image_losses = loss.worst_query
        return losses

    def _compute_outputs(
        self, images: Tensor, padding: Tensor | None, all_layers: bool, *copies: Tensor
    ) -> tuple[NetworkOutput, Tensor | None]:
        """The network's outputs and, given the fields of `JitteredBoxes`, the refiner's loss."""
        output, refiner = self.network(images, padding, all_layers), self.network.box_refiner
        refiner_loss = None
        if copies and refiner is not None:
            refiner_loss = refiner.sum_losses(output.edges, JitteredBoxes(*copies))
        if not self.query_heads:  # a graph would copy these, and their gradients
            output = output._replace(features=[], edges=None)
        return output, refiner_loss

    def _mask_losses(
        self,
        output: NetworkOutput,
        images: Tensor,
        queries: Tensor,
        samples: Sequence[Sample],
        totals: StepTotals,
    ) -> dict[str, Tensor]:
        if (head := self.network.mask_head) is None:
            return {}
        labelled = [sample["instances"] for sample in samples]
        has_masks = [one.has("gt_masks") for one in labelled if len(one)]
        if not all(has_masks):
            log_first_n(logging.WARNING, _NO_MASKS, name=__name__)
        if isinstance(head, CropMaskHead):
            assert isinstance(output.masks, CropMaskContext)
            focal, dice = head.losses(output.masks, queries, samples, totals)
        elif any(has_masks):
            masks, masked = pad_masks(samples, totals.canvas, self.device)
            logits = head(output.masks, images[masked], queries[masked])
            focal, dice = mask_losses(logits, masks, totals)
        else:  # DDP waits for a gradient of every parameter, on an empty batch too
            first = images.new_zeros(1)
            focal = dice = head(output.masks, first, first).sum() * 0
        return {"loss_mask": self.weights.focal * focal, "loss_dice": self.weights.dice * dice}

    def _predict(self, samples: Sequence[Sample]) -> list[dict[str, Any]]:
        """Detections are chosen on the host, so a batch waits for the device once, and once more
        for its masks."""
        seen = self._run_network(samples)
        logits_and_boxes = batched(to_host([x for one in seen for x in one.logits_and_boxes()]), 2)
        chosen = [
            self._choose(logits, boxes, one.output_size)
            for one, (logits, boxes) in zip(seen, logits_and_boxes, strict=True)
        ]
        results: list[dict[str, Any]] = [{"instances": instances} for instances, _ in chosen]
        if self.network.mask_head is not None:
            for result, more in zip(results, self._segment(seen, chosen), strict=True):
                result |= more
        on_host = get_inference_options().on_host
        if self.query_heads or not on_host:
            for result, one in zip(results, seen, strict=True):
                instances = result["instances"].to(self.device)
                for head in self.query_heads:
                    queries = instances.pred_queries
                    head.predict(
                        one.output, torch.full_like(queries, one.image), queries, instances
                    )
                result["instances"] = instances.to("cpu") if on_host else instances
        return results

    def _run_network(self, samples: Sequence[Sample]) -> list[_Seen]:
        # Only images of one size share a pass: padding would make a result depend on its batch.
        by_size = defaultdict(list)
        for index, sample in enumerate(samples):
            by_size[sample_shape(sample)[:2]].append(index)
        seen = {}
        for size, indices in by_size.items():
            inputs = *pad_images([samples[i] for i in indices], size, self.device), False
            if len(indices) * size[0] * size[1] <= _MAX_GRAPHED_PIXELS:
                output, _ = call_graphed(self.network, self._compute_outputs, *inputs)
            else:
                output, _ = self._compute_outputs(*inputs)
            for image, index in enumerate(indices):
                sample = samples[index]
                output_size = sample.get("height", size[0]), sample.get("width", size[1])
                seen[index] = _Seen(output, image, size, output_size)
        return [seen[index] for index in range(len(samples))]

    def _choose(self, logits: Tensor, boxes: Tensor, size: Size) -> tuple[Instances, Instances]:
        """One image's things, and the detections that compete for its pixels if it is panoptic."""
        if not (logits.isfinite().all() and boxes.isfinite().all()):
            raise UserError(
                "The model's outputs are not finite. If it runs in fp16, use fp32; otherwise "
                "its training diverged: train again with a lower SOLVER.BASE_LR."
            )
        threshold = get_inference_options().threshold
        scores, labels, corners, queries = decode_detections(logits, boxes, self.class_terms, *size)
        candidates = Instances(
            size,
            pred_boxes=Boxes(corners),
            scores=scores,
            pred_classes=labels,
            pred_queries=queries,
        )
        min_score = self.score_threshold if threshold is None else threshold
        instances = candidates[torch.tensor(self.is_thing)[labels] & (scores >= min_score)]
        if self.nms_limits:
            instances = center_nms(instances, *self.nms_limits)
        if self.panoptic_threshold is None:
            return instances, candidates[:0]
        min_score = self.panoptic_threshold if threshold is None else threshold
        return instances, candidates[scores > min_score]

    def _segment(
        self, seen: Sequence[_Seen], chosen: Sequence[tuple[Instances, Instances]]
    ) -> list[dict[str, Any]]:
        """Gives the things their masks, and returns the panoptic outputs if there are any."""
        options, thing_logits, outputs = get_inference_options(), [], []
        for one, (instances, segments) in zip(seen, chosen, strict=True):
            # One query can stand behind several detections, and its mask is computed once.
            all_queries = torch.cat([instances.pred_queries, segments.pred_queries])
            queries, rows = (send(x, self.device) for x in all_queries.unique(return_inverse=True))
            logits = self.mask_logits(one.output, one.image, queries, one.input_size)
            thing_logits.append(logits[rows[: len(instances)]])
            outputs.append(self._panoptic(one, segments, logits[rows[len(instances) :]]))
        upsample = upsample_rle if options.rle_masks else upsample_dense
        thing_logits = to_host(thing_logits) if options.on_host else thing_logits
        for (instances, _), logits in zip(chosen, thing_logits, strict=True):
            instances.pred_masks = upsample(logits, instances.image_size, self.mask_threshold)
        return outputs

    def _panoptic(self, seen: _Seen, segments: Instances, logits: Tensor) -> dict[str, Any]:
        if self.panoptic_threshold is None:
            return {}
        options = get_inference_options()
        ids, segments_info = merge_masks(
            logits,
            segments.pred_classes,
            segments.scores,
            self.is_thing,
            seen.input_size,
            seen.output_size,
            self.panoptic_min_area,
        )
        ids = ids.cpu() if options.on_host else ids
        if options.rle_masks:
            return {"panoptic_seg": (ids, segments_info)}
        sem_seg = semantic_map(ids, segments_info, len(self.is_thing))
        return {"panoptic_seg": (ids, segments_info), "sem_seg": sem_seg}

    def mask_logits(
        self, output: NetworkOutput, image: int, queries: Tensor, input_size: Size
    ) -> Tensor:
        """[N, H / 4, W / 4] for some queries [N] of one image of the batch."""
        head = self.network.mask_head
        if head is None or not len(queries):
            return output.logits.new_zeros(0, 1, 1)
        chunks = queries.split(masks_per_chunk(input_size, self.device))
        return torch.cat([head(output.masks, torch.full_like(c, image), c) for c in chunks])
