import pytest
import torch
from detectron2.modeling import build_model as build_stock_model
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from detr_d2.config.loading import load_config
from detr_d2.modeling.build import build_model
from detr_d2.modeling.narrow_convolutions import unstride_narrow_convolutions
from tests.tiny import RESNET, SIMCLR, TINY


@given(st.integers(1, 15), st.integers(2, 3), st.integers(1, 24), st.integers(1, 24))
def test_outputs_and_gradients_are_those_of_the_strided_convolution(
    channels, stride, rows, columns
):
    conv = nn.Conv2d(channels, 8, 1, stride).to(memory_format=torch.channels_last)
    x = torch.randn(4, channels, rows, columns).to(memory_format=torch.channels_last)
    expected = torch.conv2d(x.double(), conv.weight.double(), conv.bias.double(), stride).float()
    unstride_narrow_convolutions(conv)
    actual = conv(x)
    torch.testing.assert_close(actual, expected)
    gradients = [torch.autograd.grad(y.square().mean(), conv.weight) for y in (actual, expected)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("config", "settings", "build"),
    [
        ("base_detr", TINY | {"MODEL.DETR.NUM_CLASSES": 3}, build_stock_model),
        ("simclr_r50", SIMCLR, build_stock_model),
        ("COCO-Detection/faster_rcnn_R_50_FPN_1x", RESNET, build_model),
    ],
)
def test_no_model_has_the_shape_that_corrupts_the_heap(config, settings, build):
    model = build(load_config(config, settings | {"MODEL.RESNETS.RES2_OUT_CHANNELS": 4}))
    pointwise = [m for m in model.modules() if isinstance(m, nn.Conv2d) and m.kernel_size == (1, 1)]
    assert min(conv.in_channels for conv in pointwise) == 4
    assert min(conv.in_channels for conv in pointwise if conv.stride != (1, 1)) == 16
