"""The tensor-only core that training, prediction, compilation and export share."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import Backbone, ResNet, build_backbone, build_resnet_backbone
from torch import Tensor, nn

from detr_d2.errors import UserError
from detr_d2.modeling.boxes import box_cxcywh_to_xyxy
from detr_d2.modeling.class_metadata import read_is_thing
from detr_d2.modeling.heads.box_refiner import BoxRefiner
from detr_d2.modeling.heads.crop_encoder import FeatureMap
from detr_d2.modeling.heads.crop_mask_head import CropMaskContext, CropMaskHead
from detr_d2.modeling.heads.mask_head import MaskContext, MaskHead
from detr_d2.modeling.heads.novelty_filter import NoveltyFilter, describe_regions
from detr_d2.modeling.heads.region_classifier import RegionClassifier, box_core
from detr_d2.modeling.heads.region_head import RegionHead
from detr_d2.modeling.heads.region_projection import LEVELS, FrozenBranch
from detr_d2.modeling.linear import Linear
from detr_d2.modeling.normalize import Normalize
from detr_d2.modeling.position_encoding import PositionEmbeddingLearned, PositionEmbeddingSine
from detr_d2.modeling.teacher import Teacher, embed_with_tokens
from detr_d2.modeling.transformer import Transformer

_REFINER_LEVELS = 2  # res4 and res3; res2 costs more and gains nothing


class NetworkOutput(NamedTuple):
    logits: Tensor  # [L, B, Q, K + 1]
    boxes: Tensor  # [L, B, Q, 4], (cx, cy, w, h) normalized by the unpadded image
    features: list[Tensor]  # the backbone's last two outputs, each [B, C, h, w]
    masks: MaskContext | CropMaskContext | None
    states: Tensor  # [L, B, Q, D], the decoder's output embeddings
    edges: FeatureMap | None = None  # what the box refiner reads


class BoxHead(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Linear(a, b) for a, b in pairwise([width, width, width, 4]))

    def forward(self, x: Tensor) -> Tensor:
        *hidden_layers, last = self.layers
        for layer in hidden_layers:
            x = F.relu(layer(x))
        return last(x).sigmoid()


class DetrNetwork(nn.Module):
    @configurable
    def __init__(
        self,
        *,
        normalize: Normalize,
        backbone: Backbone,
        levels: Sequence[str],
        position: nn.Module,
        transformer: Transformer,
        width: int,
        queries: int,
        classes: int,
        region_head: bool,
        mask_head: MaskHead | CropMaskHead | None,
        box_refiner: BoxRefiner | None = None,
        projection: FrozenBranch | None = None,
        teacher: Teacher | None = None,
        novelty_filter: bool = False,
    ) -> None:
        super().__init__()
        self.normalize = normalize
        self.backbone = backbone
        self.levels = levels  # the backbone output that the encoder reads, then ever finer ones
        channels = [backbone.output_shape()[name].channels for name in levels]
        self.input_proj = nn.Conv2d(channels[0], width, 1)
        self.position = position
        self.transformer = transformer
        self.query_embed = nn.Embedding(queries, width)
        self.class_embed = Linear(width, classes + 1)
        self.region_head = RegionHead(channels[:2], classes) if region_head else None
        self.bbox_embed = BoxHead(width)
        self.box_refiner, self.mask_head = box_refiner, mask_head
        self.teacher, self.projection = teacher, projection
        embedder = teacher or projection
        self.region_classifier = RegionClassifier(embedder.dim, classes) if embedder else None
        described = sum(channels[:2]) + width
        self.novelty_filter = NoveltyFilter(described, classes) if novelty_filter else None

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, object]:
        detr = cfg.MODEL.DETR
        backbone = _build_backbone(cfg)
        shapes = backbone.output_shape()
        names = list(shapes)
        in_feature = detr.IN_FEATURE or names[-1]
        if in_feature not in names:
            raise UserError(f"MODEL.DETR.IN_FEATURE must be one of the backbone's outputs: {names}")
        finer = names[: names.index(in_feature)][::-1][:3]
        if _has_masks(cfg) and len(finer) < 3:
            raise UserError(f"Masks need three backbone outputs below {in_feature}: {names}")
        finer_shapes = [shapes[name] for name in finer]
        # Without a finer level than the decoder's, a refiner would have nothing to add.
        refines = detr.BOX_REFINER and finer and all(shape.stride for shape in finer_shapes)
        is_sine = detr.POSITION_EMBEDDING == "sine"
        position = PositionEmbeddingSine if is_sine else PositionEmbeddingLearned
        return {
            "normalize": Normalize(cfg.MODEL.PIXEL_MEAN, cfg.MODEL.PIXEL_STD),
            "backbone": backbone,
            "levels": [in_feature, *finer],
            "position": position(detr.HIDDEN_DIM),
            "transformer": Transformer(
                d_model=detr.HIDDEN_DIM,
                nhead=detr.NHEADS,
                dim_feedforward=detr.DIM_FEEDFORWARD,
                encoder_layers=detr.ENC_LAYERS,
                decoder_layers=detr.DEC_LAYERS,
                dropout=detr.DROPOUT,
                pre_norm=detr.PRE_NORM,
            ),
            "width": detr.HIDDEN_DIM,
            "queries": detr.NUM_OBJECT_QUERIES,
            "classes": len(read_is_thing(cfg)),
            "region_head": detr.REGION_HEAD,
            "mask_head": _build_mask_head(detr, finer_shapes) if _has_masks(cfg) else None,
            "box_refiner": BoxRefiner(finer_shapes[:_REFINER_LEVELS]) if refines else None,
            "projection": _build_frozen_branch(cfg) if detr.PROJECTION_DIM else None,
            "teacher": Teacher(cfg) if cfg.MODEL.TEACHER.KEEP else None,
            "novelty_filter": detr.NOVELTY_FILTER and not cfg.MODEL.PANOPTIC_ON,
        }

    def forward(
        self, images: Tensor, padding: Tensor | None = None, all_layers: bool = False
    ) -> NetworkOutput:
        """images [B, 3, H, W] from 0 to 255; padding [B, H, W] is True outside each image."""
        pixels = self.normalize(images)
        if padding is not None:
            pixels = pixels.masked_fill_(padding[:, None], 0.0)
        by_name = self._features(pixels)
        features = [by_name[name] for name in self.levels]
        projected = self.input_proj(features[0])  # [B, D, h, w]

        if padding is None:
            not_mask, attn_mask = torch.ones_like(projected[:1, 0], dtype=torch.bool), None
        else:
            not_mask = F.interpolate(padding[:, None].float(), projected.shape[2:])[:, 0] == 0
            attn_mask = torch.where(not_mask, 0.0, -torch.inf).flatten(1)[:, None, None]
        queries = self.query_embed.weight[None].expand(images.shape[0], -1, -1)
        tokens = projected.flatten(2).transpose(1, 2)
        states, memory = self.transformer(tokens, self.position(not_mask), queries, attn_mask)

        states = states if all_layers else states[-1:]
        with torch.autocast(images.device.type, enabled=False):  # bf16 would round boxes to 1/256
            logits, boxes = self.class_embed(states), self.bbox_embed(states)
        canvas, image_sizes = _sizes(images, padding)
        to_canvas = (image_sizes / canvas).repeat(1, 2)[:, None]  # [B, 1, 4]
        if self.region_head is not None:
            logits = logits + self.region_head(features[:2], boxes.detach() * to_canvas)

        is_predicting = not (self.training or all_layers)
        edges = None
        if self.box_refiner is not None:
            edges = self.box_refiner.encoder.fuse(features[1:], image_sizes)
            if is_predicting:
                boxes = self.box_refiner.refine(edges, boxes[-1])[None]
        on_canvas = boxes[-1].detach() * to_canvas
        if self.region_classifier is not None and is_predicting:
            logits = self.region_classifier(logits, self.embed_regions(images, on_canvas)[None])
        if self.novelty_filter is not None and is_predicting:
            regions = describe_regions(features[:2], states[-1], on_canvas)
            logits = self.novelty_filter(logits[-1], regions)[None]
        masks: MaskContext | CropMaskContext | None = None
        if isinstance(self.mask_head, CropMaskHead):
            corners = box_cxcywh_to_xyxy(on_canvas) * canvas.repeat(2)
            masks = self.mask_head.context(states[-1], features[1:], corners, image_sizes, canvas)
        elif self.mask_head is not None:
            masks = self.mask_head.context(
                states[-1], memory, projected, features[1:], attn_mask, on_canvas
            )
        return NetworkOutput(logits, boxes, features[:2], masks, states, edges)

    def embed_regions(self, images: Tensor, boxes: Tensor) -> Tensor:
        """What the region classifier reads for normalized boxes [B, Q, 4]: [B, Q, 2D]."""
        boxes = box_core(boxes)
        if self.teacher is not None:
            patches, cls_token = self.teacher(images)
            return embed_with_tokens(patches, cls_token, boxes)
        assert self.projection is not None
        return self.projection.embed(self.normalize(images), boxes)

    def _features(self, pixels: Tensor) -> dict[str, Tensor]:
        multiple = self.backbone.size_divisibility
        if multiple <= 1:
            return self.backbone(pixels)
        # A feature pyramid needs round sizes. The cells of the added border are cut off again.
        height, width = pixels.shape[2:]
        features = self.backbone(F.pad(pixels, (0, -width % multiple, 0, -height % multiple)))
        cropped = {}
        for name, shape in self.backbone.output_shape().items():
            rows, columns = ((side + shape.stride - 1) // shape.stride for side in (height, width))
            cropped[name] = features[name][:, :, :rows, :columns]
        return cropped


def holds_detr(model: nn.Module) -> bool:
    return any(isinstance(module, DetrNetwork) for module in model.modules())


def _sizes(images: Tensor, padding: Tensor | None) -> tuple[Tensor, Tensor]:
    """The width and height of the canvas [2], and of each image on it [B, 2]."""
    canvas = torch.stack(
        [torch.full((), images.shape[axis], device=images.device) for axis in (3, 2)]
    ).float()
    if padding is None:
        return canvas, canvas.expand(images.shape[0], 2)
    first_row, first_column = padding[:, 0], padding[:, :, 0]
    return canvas, canvas - torch.stack([first_row.sum(1), first_column.sum(1)], dim=1)


def _build_mask_head(detr: CfgNode, shapes: Sequence[ShapeSpec]) -> MaskHead | CropMaskHead:
    if not detr.CROP_MASK_HEAD:
        channels = [shape.channels for shape in shapes]
        return MaskHead(detr.HIDDEN_DIM, detr.NHEADS, channels, detr.MASK_BOX_PRIOR)
    if not all(shape.stride for shape in shapes):
        raise UserError(
            "The backbone's output_shape() gives no strides. Add them, or give "
            "MODEL.DETR.CROP_MASK_HEAD False."
        )
    return CropMaskHead(detr.HIDDEN_DIM, shapes)


def _has_masks(cfg: CfgNode) -> bool:
    return cfg.MODEL.MASK_ON or cfg.MODEL.PANOPTIC_ON


def _build_frozen_branch(cfg: CfgNode) -> FrozenBranch:
    cfg = cfg.clone()
    cfg.defrost()
    resnets = cfg.MODEL.RESNETS
    resnets.OUT_FEATURES, resnets.RES5_DILATION = sorted(LEVELS), 1  # as it was pretrained
    cfg.MODEL.BACKBONE.FREEZE_AT = 5
    resnet = build_resnet_backbone(cfg, ShapeSpec(channels=3))
    return FrozenBranch(resnet, cfg.MODEL.DETR.PROJECTION_DIM)


def _build_backbone(cfg: CfgNode) -> Backbone:
    cfg = cfg.clone()
    cfg.defrost()
    resnets, detr = cfg.MODEL.RESNETS, cfg.MODEL.DETR
    resnets.RES5_DILATION = resnets.RES5_DILATION or 1  # 0 is "not chosen"
    if cfg.MODEL.BACKBONE.NAME == "build_resnet_backbone":
        stages = ["res2", "res3", "res4", "res5"]
        last = stages.index(detr.IN_FEATURE) if detr.IN_FEATURE in stages else 3
        # Only those that are read, as the others would be kept in memory for nothing.
        finer = _REFINER_LEVELS if detr.BOX_REFINER else int(detr.REGION_HEAD)
        first = 0 if _has_masks(cfg) else max(0, last - finer)
        resnets.OUT_FEATURES = stages[first : last + 1]
    backbone = build_backbone(cfg)
    if detr.RESNET_BLOCKS:
        if not isinstance(backbone, ResNet):
            raise UserError("MODEL.DETR.RESNET_BLOCKS is for a plain ResNet.")
        for stage, blocks in zip(backbone.stages, detr.RESNET_BLOCKS, strict=False):
            del stage[blocks:]
    if isinstance(backbone, ResNet) and hasattr(backbone, "res5") and resnets.RES5_DILATION == 2:
        # DETR-DC5 dilates res5's blocks by 1, 2, 2, where Detectron2 has 2, 2, 2.
        backbone.res5[0].conv2.dilation = backbone.res5[0].conv2.padding = (1, 1)
    return backbone
