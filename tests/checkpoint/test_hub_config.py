"""Files of transformers and timm compute here what they compute there, or are refused."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

from detr_d2 import Predictor, UserError
from detr_d2.checkpoint.weights import read_weights

SMALL = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "num_queries": 5, "num_labels": 2}
SMALL |= {"encoder_ffn_dim": 16, "decoder_ffn_dim": 16}


def resnet(**options):
    sizes = {"embedding_size": 8, "hidden_sizes": [16, 32, 64, 128], "out_features": ["stage4"]}
    return transformers.ResNetConfig(**sizes, **options)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("Detr", {"backbone_config": resnet(downsample_in_bottleneck=True)}),
        ("Detr", {"backbone_config": resnet(), "dilation": True}),
        ("Detr", {"dilation": True, "encoder_attention_heads": 2, "decoder_attention_heads": 2}),
        ("TableTransformer", {"backbone": "resnet18"}),
    ],
)
@torch.no_grad()
def test_variants_that_match(tmp_path, kind, options):
    config = getattr(transformers, f"{kind}Config")(**SMALL, **options)
    oracle = getattr(transformers, f"{kind}ForObjectDetection")(config).eval()
    for name, tensor in oracle.state_dict().items():  # as initialised, the image hardly matters
        if "backbone" not in name:
            tensor += 0.2 * torch.randn_like(tensor)
        elif tensor.dim() == 4:
            torch.nn.init.kaiming_normal_(tensor, nonlinearity="linear")
        elif name.endswith("weight"):
            tensor.fill_(1)
    oracle.save_pretrained(tmp_path)
    statistics = {"image_mean": [0.5, 0.4, 0.3], "image_std": 0.25}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(statistics))

    image = torch.rand(1, 3, 96, 128)
    expected = oracle(pixel_values=(image - torch.tensor([0.5, 0.4, 0.3])[:, None, None]) / 0.25)
    output = Predictor(tmp_path, device="cpu").model.network(image * 255)
    torch.testing.assert_close(output.logits[-1], expected.logits, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(output.boxes[-1], expected.pred_boxes, atol=1e-4, rtol=1e-4)


def read_with(config, folder):
    save_file({"weight": torch.ones(1)}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return read_weights(str(folder))


def detr(**settings):
    return {"model_type": "detr"} | settings


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (detr(activation_function="gelu"), "activation_function gelu"),
        (detr(decoder_attention_heads=4), "decoder_attention_heads"),
        (detr(encoder_ffn_dim=64), "encoder_ffn_dim"),
        (detr(auxiliary_loss=True), "auxiliary_loss"),
        (detr(num_channels=1), "num_channels 1"),
        (detr(backbone="resnetblur50"), "resnetblur50"),
        (detr(backbone="resnet18", dilation=True), "output_stride 16 for resnet18"),
        (detr(backbone_kwargs={"output_stride": 8}), "output_stride 8"),
        (detr(backbone_kwargs={"out_indices": [1, 2, 3]}), "out_indices"),
        (detr(backbone_config=resnet(hidden_act="silu").to_dict()), "hidden_act silu"),
        (detr(backbone_config={"model_type": "swin"}), "model_type swin"),
        ({"model_type": "conditional_detr"}, "model_type conditional_detr"),
        (resnet(downsample_in_first_stage=True).to_dict(), "downsample_in_first_stage"),
        ({"architecture": "resnetaa50"}, "resnetaa50"),
    ],
)
def test_variants_that_are_refused(tmp_path, config, cause):
    with pytest.raises(UserError, match=cause):
        read_with(config, tmp_path)


@pytest.mark.parametrize(
    ("settings", "dilation"),
    [
        ({"backbone": "resnet101"}, 2),
        ({"backbone": "microsoft/resnet-50", "use_timm_backbone": False}, 1),
    ],
)
def test_dilation_as_transformers_4_wrote_it(tmp_path, settings, dilation):
    facts = read_with(detr(dilation=True, **settings), tmp_path).facts
    assert facts["MODEL.RESNETS.RES5_DILATION"] == dilation
