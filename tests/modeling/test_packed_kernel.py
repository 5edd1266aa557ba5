import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from detr_d2 import Predictor, UserError
from detr_d2.modeling.linear import Linear
from tests.tiny import tiny_model


@pytest.fixture(scope="module")
def backbone():
    torch.manual_seed(0)
    backbone = tiny_model(
        {"MODEL.MASK_ON": True, "MODEL.RESNETS.RES5_DILATION": 2}
    ).network.backbone
    for name, buffer in backbone.named_buffers():
        buffer.uniform_(-0.1, 0.1) if name.endswith(("bias", "mean")) else buffer.uniform_(0.5, 1)
    return backbone.eval()


def packed_and_plain(module, x):
    with torch.no_grad():
        packed = module(x)
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            return packed, module(x)


@settings(max_examples=10, deadline=None)
@given(st.integers(1, 3), st.integers(8, 100), st.integers(8, 100))
def test_a_backbone_gives_the_plain_operators_result_at_any_shape(backbone, batch, height, width):
    outputs = packed_and_plain(backbone, torch.randn(batch, 3, height, width))
    torch.testing.assert_close(*outputs, rtol=1e-4, atol=1e-4)


def test_no_nan_is_lost_in_a_relu(backbone):
    broken, x = copy.deepcopy(backbone), torch.randn(1, 3, 32, 32)
    with torch.no_grad():
        assert backbone(x * torch.nan)["res5"].isnan().all()
        broken.res3[1].conv1.weight[0, 0] = torch.nan
        with pytest.raises(UserError, match="not finite"):
            broken(x)


def test_a_used_model_can_be_copied_and_given_other_weights(backbone):
    pairs = [(backbone, torch.randn(1, 3, 32, 32)), (Linear(4, 8), torch.randn(3, 4))]
    for used, x in pairs:
        first = packed_and_plain(used, x)[0]
        module = copy.deepcopy(used)
        torch.testing.assert_close(packed_and_plain(module, x)[0], first, rtol=0, atol=0)
        module.load_state_dict({name: 0.9 * value for name, value in used.state_dict().items()})
        torch.testing.assert_close(*packed_and_plain(module, x), rtol=1e-4, atol=1e-4)


def test_a_linear_layer_follows_a_fused_optimizer():
    layer, x = Linear(4, 8), torch.randn(3, 4)
    optimizer = torch.optim.AdamW(layer.parameters(), 0.1, fused=True)
    for _ in range(2):
        torch.testing.assert_close(*packed_and_plain(layer, x))
        layer(x, relu=True).sum().backward()
        optimizer.step()


def test_a_predictor_works_in_inference_mode_and_with_a_layer_of_the_users(trained, scenes):
    weights, photo = trained("boxes") / "model_final.pth", min(scenes.glob("val/*.jpg"))
    with torch.inference_mode():
        predictor = Predictor(weights, threshold=0)
        expected = predictor(photo)["instances"].scores
    layer = predictor.model.network.transformer.encoder[0]
    layer.linear1 = torch.nn.Sequential(layer.linear1)
    torch.testing.assert_close(predictor(photo)["instances"].scores, expected)
