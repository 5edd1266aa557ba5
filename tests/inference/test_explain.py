import pytest
import torch

from detr_d2 import Predictor
from detr_d2.data.images import probe, read_image
from detr_d2.inference.explain import attention_maps
from tests.tiny import run


@pytest.fixture
def photo(scenes):
    return min(scenes.glob("val/*.jpg"))


def test_explain(trained, photo, tmp_path):
    weights = trained("boxes") / "model_final.pth"
    predictor = Predictor(weights, threshold=0)
    found, encoder, decoder = attention_maps(predictor, predictor.prepare(read_image(photo)))
    assert encoder.shape == (4, 6, 4, 6) and decoder.shape == (len(found), 4, 6)  # DC5
    torch.testing.assert_close(decoder.sum((1, 2)), torch.ones(len(found)))
    assert not any(module._forward_pre_hooks for module in predictor.model.modules())
    run(
        "explain",
        "--weights",
        weights,
        "--input",
        photo,
        "--output",
        tmp_path,
        "--threshold",
        0,
        "--point",
        9,
        9,
    )
    assert {path.suffixes[-2] for path in tmp_path.glob("*.jpg")} == {".encoder", ".decoder"}
    assert all(probe(str(path)).is_drawing for path in tmp_path.glob("*.jpg"))
