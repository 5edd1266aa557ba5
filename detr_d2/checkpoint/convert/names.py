"""Other projects' parameter names, translated into those of Detectron2's ResNet and our `Detr`."""

import re
from typing import Any

from torch import Tensor

from detr_d2.checkpoint.portable_names import is_resnet

_TORCHVISION = [
    (r"^conv1\.", "stem.conv1."),
    (r"^bn1\.", "stem.conv1.norm."),
    (r"^layer(\d)\.", lambda match: f"res{int(match[1]) + 1}."),
    (r"\.bn(\d)\.", r".conv\1.norm."),
    (r"\.downsample\.0\.", ".shortcut."),
    (r"\.downsample\.1\.", ".shortcut.norm."),
    # transformers' own ResNet
    (r"^embedder\.embedder\.", "stem.conv1."),
    (r"^encoder\.stages\.(\d)\.layers\.", lambda match: f"res{int(match[1]) + 2}."),
    (r"\.layer\.(\d)\.", lambda match: f".conv{int(match[1]) + 1}."),
    (r"\.convolution\.", "."),
    (r"\.normalization\.", ".norm."),
]
_RESNET_HOLDERS = r"^(backbone\.(0\.body\.|(conv_encoder\.)?model\.|body\.)?|resnet\.)"
_DETR = [
    # transformers
    (r"^input_projection\.", "input_proj."),
    (r"^query_position_embeddings\.", "query_embed."),
    (r"^class_labels_classifier\.", "class_embed."),
    (r"^bbox_predictor\.", "bbox_embed."),
    (r"^(backbone\.)?position_embedding\.row_embeddings\.", "position.row_embed."),
    (r"^(backbone\.)?position_embedding\.column_embeddings\.", "position.col_embed."),
    (r"^(encoder|decoder)\.layernorm\.", r"transformer.\1_norm."),
    (r"^(encoder|decoder)\.layers\.", r"transformer.\1."),
    (r"\.self_attn_layer_norm\.", ".self_norm."),
    (r"\.encoder_attn_layer_norm\.", ".cross_norm."),
    (r"\.final_layer_norm\.", ".ffn_norm."),
    (r"\.encoder_attn\.", ".cross_attn."),
    (r"\.o_proj\.", ".out_proj."),
    (r"\.(?:mlp\.)?fc(\d)\.", r".linear\1."),
    (r"^mask_head\.conv(\d)\.(conv|norm)\.", lambda m: f"mask_head.{m[2]}s.{int(m[1]) - 1}."),
    (r"\.fpn_stages\.(\d)\.refine\.(conv|norm)\.", lambda m: f".{m[2]}s.{int(m[1]) + 2}."),
    (r"\.fpn_stages\.(\d)\.fpn_adapter\.", r".adapters.\1."),
    # the official code and its Detectron2 wrapper
    (r"^backbone\.1\.", "position."),
    (r"^transformer\.(encoder|decoder)\.norm\.", r"transformer.\1_norm."),
    (r"^transformer\.(encoder|decoder)\.layers\.", r"transformer.\1."),
    (r"\.multihead_attn\.", ".cross_attn."),
    (r"\.norm1\.", ".self_norm."),
    (r"(decoder\.\d+)\.norm2\.", r"\1.cross_norm."),
    (r"\.norm[23]\.", ".ffn_norm."),
    (r"^bbox_attention\.([qk])_(?:linear|proj)\.", r"mask_head.\1_proj."),
    (r"^mask_head\.lay(\d)\.", lambda match: f"mask_head.convs.{int(match[1]) - 1}."),
    (r"^mask_head\.gn(\d)\.", lambda match: f"mask_head.norms.{int(match[1]) - 1}."),
    (r"^mask_head\.adapter(\d)\.", lambda match: f"mask_head.adapters.{int(match[1]) - 1}."),
    (r"^mask_head\.(out_lay|output_conv)\.", "mask_head.output."),
]
_DETR_PARTS = r"(input_proj|query_embed|class_embed|bbox_embed|position|transformer|mask_head)\."
# Constants and ImageNet classifiers.
_NOT_WEIGHTS = re.compile(
    r"^criterion\.|^pixel_(mean|std)$|cell_anchors"
    r"|(^|\.)(fc|fc1000|linear)\.(weight|bias)$|^classifier\.|^stem\.fc"
)


def translate(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    translated = {}
    for name, tensor in tensors.items():
        name = re.sub(r"^(module\.|detr\.|model\.|_orig_mod\.)+", "", name)
        if _NOT_WEIGHTS.search(name):
            continue
        name = _translate_name(name)
        stem, fused, kind = name.rpartition("in_proj_")
        if fused:
            for letter, part in zip("qkv", tensor.chunk(3), strict=True):
                translated[f"{stem}{letter}_proj.{kind}"] = part
        else:
            translated[name] = tensor
    return translated


def _translate_name(name: str) -> str:
    if is_resnet(resnet := _apply(_TORCHVISION, re.sub(_RESNET_HOLDERS, "", name))):
        return resnet
    if re.match(_DETR_PARTS, detr := _apply(_DETR, name)):
        return f"network.{detr}"
    return name.replace("backbone.0.backbone.", "backbone.")


def _apply(rules: list[Any], name: str) -> str:
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name
