"""Build any registered meta-architecture, with the techniques that the config switches on."""

from detectron2.config import CfgNode
from detectron2.modeling import BACKBONE_REGISTRY, META_ARCH_REGISTRY
from torch import nn

from detr_d2.errors import UserError
from detr_d2.modeling import meta_arch  # noqa: F401 (registers Detr)
from detr_d2.modeling.network import holds_detr
from detr_d2.modeling.techniques.apply import apply_techniques
from detr_d2.modeling.techniques.center_nms import add_center_nms


def build_model(cfg: CfgNode) -> nn.Module:
    """For `Detr`, which applies the techniques itself, this equals Detectron2's `build_model`."""
    for registry, name in [
        (META_ARCH_REGISTRY, cfg.MODEL.META_ARCHITECTURE),
        (BACKBONE_REGISTRY, cfg.MODEL.BACKBONE.NAME),
    ]:
        if name not in registry:
            raise UserError(f"{name!r} is not registered. These are: {', '.join(dict(registry))}")
    nms, max_detections = cfg.TEST.CENTER_NMS, cfg.TEST.DETECTIONS_PER_IMAGE
    if nms.ENABLED:  # a stock model's own NMS would have removed the neighbours already
        cfg = cfg.clone()
        cfg.defrost()
        cfg.MODEL.ROI_HEADS.NMS_THRESH_TEST = cfg.MODEL.RETINANET.NMS_THRESH_TEST = 0.9
        cfg.TEST.DETECTIONS_PER_IMAGE = 5 * max_detections
    model = META_ARCH_REGISTRY.get(cfg.MODEL.META_ARCHITECTURE)(cfg)
    if not holds_detr(model):
        apply_techniques(model, cfg)
        if nms.ENABLED:
            add_center_nms(model, nms.IOU, nms.DISTANCE, max_detections)
    return model.to(cfg.MODEL.DEVICE)
