"""A deep DETR's weights as the start of a shallow one.

Every decoder layer was trained to predict, and a stage's later blocks only refine what its first
one gives. So the first of each still work alone, and fine-tuning mends the rest.
"""

import re
from dataclasses import replace

from detectron2.config import CfgNode

from detr_d2.checkpoint.weights import Weights

_STAGES, _DECODER = ("res2", "res3", "res4", "res5"), "network.transformer.decoder"
_LAYER = re.compile(r"(.+?)\.(\d+)\.")


def pruned(weights: Weights, cfg: CfgNode) -> Weights:
    """Without the blocks and decoder layers that the config has no place for."""
    detr, facts = cfg.MODEL.DETR, dict(weights.facts)
    depths = dict(zip(_STAGES, detr.RESNET_BLOCKS, strict=False)) | {_DECODER: detr.DEC_LAYERS}
    if weights.is_detr:
        facts["MODEL.DETR.DEC_LAYERS"] = min(facts["MODEL.DETR.DEC_LAYERS"], detr.DEC_LAYERS)
        facts["MODEL.DETR.RESNET_BLOCKS"] = detr.RESNET_BLOCKS

    def is_kept(name: str) -> bool:
        layer = _LAYER.match(name)
        return not (layer and layer[1] in depths) or int(layer[2]) < depths[layer[1]]

    tensors = {name: tensor for name, tensor in weights.tensors.items() if is_kept(name)}
    return replace(weights, tensors=tensors, facts=facts)
