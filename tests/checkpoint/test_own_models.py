"""Models with layers, heads and backbones of a user's own."""

import copy

import pytest
import torch
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from torch import nn

from detr_d2 import Predictor, UserError
from detr_d2.checkpoint.description import describe
from detr_d2.checkpoint.loading import load_weights
from detr_d2.checkpoint.weights import read_weights
from detr_d2.checkpoint.writing import save_checkpoint
from detr_d2.config.loading import load_config
from detr_d2.modeling.build import build_model
from detr_d2.pretraining.simclr import SimCLR
from tests.checkpoint.test_weights import CLASSES, scrambled
from tests.tiny import RESNET, ROOT, SIMCLR, TINY, run, tiny_config, tiny_model

OWN_BACKBONE = {"MODEL.BACKBONE.NAME": "FourConvolutions"}
HEADS = {"MODEL.MASK_ON": True, "MODEL.DETR.REGION_HEAD": True}


@BACKBONE_REGISTRY.register()
class FourConvolutions(Backbone):
    def __init__(self, cfg, input_shape):
        super().__init__()
        self.stem = nn.ModuleDict({"conv1": nn.Conv2d(3, 5, 4, 4)})  # as a ResNet names it
        self.stages = nn.ModuleList(nn.Conv2d(c, c + 2, 2, 2) for c in (5, 7, 9))

    def forward(self, x):
        layers = [self.stem.conv1, *self.stages]
        return {f"level{index}": (x := layer(x)) for index, layer in enumerate(layers)}

    def output_shape(self):
        return {f"level{i}": ShapeSpec(channels=5 + 2 * i, stride=4 << i) for i in range(4)}


def as_file(model, path, overrides=None):
    save_checkpoint(path, model, describe(tiny_config(overrides), CLASSES))
    return read_weights(str(path))


def assert_same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=0, rtol=0)


def extended(overrides=None):
    model, resnet = tiny_model(overrides), tiny_model().network.backbone
    model.fc, model.anchor, model.classifier = nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2)
    model.network.linear, model.network.attention = nn.Linear(2, 2), nn.MultiheadAttention(4, 2)
    model.teacher, model.network.backbone.second = resnet, copy.deepcopy(resnet)
    return scrambled(model)


def test_layers_of_any_name_and_further_resnets_come_back_as_saved(tmp_path):
    source, target = extended(), extended()
    load_weights(target, [as_file(source, tmp_path / "a.pth")], CLASSES, complete=True)
    assert_same(target, source)


def test_what_the_file_lacks_starts_fresh(tmp_path, caplog):
    source, target = scrambled(tiny_model()), extended()
    before, weights = copy.deepcopy(target), as_file(source, tmp_path / "a.pth")
    with caplog.at_level("INFO", "detr_d2"):
        load_weights(target, [weights], CLASSES)
    assert_same(target.network.backbone.res4, source.network.backbone.res4)
    assert_same(target.network.transformer, source.network.transformer)
    for name in ("teacher", "network.backbone.second", "network.attention"):
        assert_same(target.get_submodule(name), before.get_submodule(name))
    assert "network.attention" in caplog.text.partition("Starting fresh")[2]
    with pytest.raises(UserError, match=r"no weights for.*network\.attention"):
        load_weights(target, [weights], CLASSES, complete=True)


def test_a_file_of_detectron2s_checkpointer_is_not_translated(tmp_path):
    source, target = extended(HEADS), extended(HEADS)
    torch.save({"model": source.state_dict()}, tmp_path / "a.pth")
    weights = read_weights(str(tmp_path / "a.pth"))
    load_weights(target, [weights], CLASSES, complete=True)
    assert_same(target, source)
    assert weights.facts["MODEL.DETR.REGION_HEAD"]


def test_a_backbone_of_other_channels_keeps_all_that_does_not_read_it(tmp_path, caplog):
    source, target = scrambled(tiny_model(HEADS)), tiny_model(HEADS | OWN_BACKBONE)
    weights = as_file(source, tmp_path / "a.pth", HEADS)
    with caplog.at_level("INFO", "detr_d2"):
        load_weights(target, [weights], CLASSES)
    assert "fresh: backbone, input projection, region head, mask head's adapters." in caplog.text
    for name in ("transformer", "class_embed", "bbox_embed", "mask_head.convs"):
        assert_same(target.network.get_submodule(name), source.network.get_submodule(name))
    frozen = tiny_model(HEADS | OWN_BACKBONE | {"MODEL.DETR.FROZEN_WEIGHTS": "a.pth"})
    with pytest.raises(UserError, match="input_proj"):  # it would stay random
        load_weights(frozen, [weights], CLASSES)


def test_an_own_backbone_trains_under_the_default_recipe(scenes, tmp_path):
    as_file(tiny_model(), tmp_path / "base.pth")
    settings = TINY | OWN_BACKBONE | {"MODEL.BASE_WEIGHTS": tmp_path / "base.pth"}
    run("train", "--data", scenes, settings, OUTPUT_DIR=tmp_path / "run")
    predictor = Predictor(tmp_path / "run" / "model_final.pth", device="cpu")
    assert predictor.model.network.input_proj.in_channels == 11


def test_a_c4_models_res5_is_in_its_head(tmp_path):
    source = scrambled(tiny_model())
    c4 = build_model(load_config("COCO-Detection/faster_rcnn_R_50_C4_1x", RESNET))
    load_weights(c4, [as_file(source, tmp_path / "detr.pth")], CLASSES)
    assert_same(c4.roi_heads.res5, source.network.backbone.res5)
    load_weights(target := tiny_model(), [as_file(c4, tmp_path / "c4.pth")], CLASSES)
    assert_same(target.network.backbone, source.network.backbone)


def test_a_format_1_simclr_checkpoint_gives_its_trained_backbone_and_not_the_frozen_copy():
    path = ROOT / "tests/checkpoint/format1/simclr_0000002.pth"
    state, weights = torch.load(path)["model"], read_weights(str(path))
    name = "res5.0.conv1.weight"
    assert not torch.equal(state[f"backbone.{name}"], state[f"anchor.{name}"])
    model = SimCLR(load_config("simclr_r50_adapt", SIMCLR | weights.facts))
    load_weights(model, [weights], [], complete=True)
    assert torch.equal(model.backbone.state_dict()[name], state[f"backbone.{name}"])
