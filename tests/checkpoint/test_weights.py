import argparse
import os
import pickle
import re

import numpy as np
import pytest
import torch
import torchvision
from detectron2.config import CfgNode

from detr_d2 import Predictor, UserError
from detr_d2.checkpoint.description import describe
from detr_d2.checkpoint.loading import load_weights
from detr_d2.checkpoint.weights import read_weights
from detr_d2.checkpoint.writing import save_checkpoint
from detr_d2.config.loading import load_config
from detr_d2.data.datasets.records import Category
from detr_d2.modeling.build import build_model
from detr_d2.recipe.from_weights import adopt_for_training
from tests.tiny import RESNET, TINY, refusal, saved, tiny_config, tiny_model

CLASSES = [Category(i, name) for i, name in enumerate(["cat", "dog", "owl"])]
MASKS = {"MODEL.MASK_ON": True, "MODEL.DETR.PRE_NORM": True}


def scrambled(model):
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor += 0.02 * (torch.rand_like(tensor) - 0.5)
    return model


def as_official(state, wrapper):
    """Our tensors under the names of facebookresearch/detr or of its Detectron2 wrapper."""
    official = {}
    for name, tensor in state.items():
        name = name.removeprefix("network.")
        if match := re.match(r"(transformer.*)([qkv])_proj\.(\w+)", name):
            tensor = torch.cat([state[f"network.{match[1]}{x}_proj.{match[3]}"] for x in "qkv"])
            name = f"{match[1]}in_proj_{match[3]}"
        rules = [
            (r"(decoder\.\d)\.ffn_norm", r"\1.norm3"),
            (r"(ffn|cross)_norm", "norm2"),
            ("self_norm", "norm1"),
            ("cross_attn", "multihead_attn"),
            (r"coder\.(\d)", r"coder.layers.\1"),
            ("coder_norm", "coder.norm"),
            (r"mask_head\.([qk])_proj", r"bbox_attention.\1_linear"),
            (r"convs\.(\d)", lambda m: f"lay{int(m[1]) + 1}"),
            (r"norms\.(\d)", lambda m: f"gn{int(m[1]) + 1}"),
            (r"adapters\.(\d)", lambda m: f"adapter{int(m[1]) + 1}"),
            (r"\.output\.", ".out_lay."),
            (r"^backbone\.", "backbone.0.backbone." if wrapper else "backbone.0.body."),
        ]
        if not wrapper:
            rules += [
                (r"stem\.", ""),
                (r"res(\d)", lambda m: f"layer{int(m[1]) - 1}"),
                (r"conv(\d)\.norm", r"bn\1"),
                (r"shortcut\.norm", "downsample.1"),
                ("shortcut", "downsample.0"),
            ]
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        inner = "" if name.startswith(("mask_head", "bbox_attention")) else "detr."
        official[f"{'detr.' * wrapper}{inner}{name}"] = tensor
    return official | {"criterion.empty_weight": torch.ones(4)}


@pytest.mark.parametrize("wrapper", [False, True])
def test_official_and_wrapper_files_load_whole(tmp_path, wrapper):
    source, target = scrambled(tiny_model(MASKS)), tiny_model(MASKS)
    extras = {"args": argparse.Namespace(nheads=4, dilation=False), "best": np.float64(0.4)}
    torch.save({"model": as_official(source.state_dict(), wrapper), **extras}, tmp_path / "a.pth")
    weights = read_weights(str(tmp_path / "a.pth"))
    load_weights(target, [weights], CLASSES, complete=True)
    torch.testing.assert_close(target.state_dict(), source.state_dict(), atol=0, rtol=0)
    assert weights.facts["MODEL.DETR.PRE_NORM"] and weights.facts["MODEL.DETR.NHEADS"] == 4


@pytest.mark.parametrize("dilated", [False, True])
@torch.no_grad()
def test_a_torchvision_resnet_computes_the_same_features(tmp_path, dilated):
    resnet = torchvision.models.resnet50(replace_stride_with_dilation=[False, False, dilated])
    torch.save(scrambled(resnet).state_dict(), tmp_path / "resnet.pth")
    weights = read_weights(str(tmp_path / "resnet.pth"))
    settings = {"MODEL.RESNETS.STRIDE_IN_1X1": True, "MODEL.RESNETS.RES5_DILATION": 1 + dilated}
    cfg = load_config("base_detr", settings | {"MODEL.DEVICE": "cpu", "INPUT.FORMAT": "BGR"})
    cfg.USER_KEYS = ()  # as if a stock config had set them
    adopt_for_training(cfg, [weights])
    assert cfg.INPUT.FORMAT == "RGB"
    model, x = build_model(cfg), torch.randn(1, 3, 64, 64)
    load_weights(model, [weights], CLASSES)
    expected = torch.nn.Sequential(*list(resnet.eval().children())[:-2])(x)
    assert (model.network.backbone(x)["res5"] - expected).norm() < 1e-4 * expected.norm()


def test_lightlys_tutorial_file(tmp_path):
    source = build_model(load_config("COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x", RESNET))
    torch.save({"model": source.state_dict()}, tmp_path / "my_model.pth")
    cfg, weights = tiny_config(), read_weights(str(tmp_path / "my_model.pth"))
    adopt_for_training(cfg, [weights])
    assert (cfg.INPUT.FORMAT, cfg.MODEL.RESNETS.STRIDE_IN_1X1) == ("RGB", True)
    load_weights(model := build_model(cfg), [weights], CLASSES)
    torch.testing.assert_close(
        model.network.backbone.state_dict(), source.backbone.bottom_up.state_dict()
    )


def test_a_caffe2_pickle(tmp_path):
    backbone, blobs = (
        tiny_model().network.backbone,
        {"fc1000_w": np.ones(3), "conv1_b": np.zeros(8)},
    )
    for name, tensor in backbone.state_dict().items():
        for old, new in [
            ("stem.conv1.norm", "res_conv1_bn"),
            ("stem.", ""),
            *zip(
                (".conv1", ".conv2", ".conv3", ".shortcut"),
                (".branch2a", ".branch2b", ".branch2c", ".branch1"),
                strict=True,
            ),
            *[("norm", "bn"), ("bn.weight", "bn.s"), ("weight", "w"), ("bias", "b"), (".", "_")],
        ]:
            name = name.replace(old, new)
        if "running" not in name:
            blobs[name] = tensor.numpy()
    (tmp_path / "R-50.pkl").write_bytes(pickle.dumps(blobs, protocol=2))
    cfg, weights = tiny_config(), read_weights(str(tmp_path / "R-50.pkl"))
    adopt_for_training(cfg, [weights])
    assert (cfg.INPUT.FORMAT, cfg.MODEL.PIXEL_STD) == ("BGR", [1, 1, 1])
    stock = load_config(
        "COCO-Detection/retinanet_R_50_FPN_1x", RESNET | {"MODEL.PIXEL_STD": [57] * 3}
    )
    adopt_for_training(stock, [weights])
    assert stock.MODEL.PIXEL_STD == [57] * 3  # a stock config knows its own weights best
    load_weights(model := scrambled(build_model(cfg)), [weights], CLASSES)
    torch.testing.assert_close(model.network.backbone.state_dict(), backbone.state_dict())


@pytest.fixture
def ours(tmp_path):
    model = scrambled(tiny_model())
    save_checkpoint(tmp_path / "ours.pth", model, describe(tiny_config(), CLASSES))
    return model, tmp_path / "ours.pth"


def test_classes_match_by_name_queries_grow_and_a_mask_head_starts_fresh(ours, caplog):
    source, path = ours
    target = tiny_model(
        {"MODEL.MASK_ON": True, "MODEL.DETR.NUM_OBJECT_QUERIES": 25, "MODEL.DETR.REGION_HEAD": True}
    )
    classes = [Category(0, "Owl"), Category(1, "fox"), Category(2, "cat")]
    with caplog.at_level("INFO", "detr_d2"):
        load_weights(target, [read_weights(str(path))], classes)
    old, new = source.network, target.network
    assert torch.equal(new.class_embed.weight[[0, 2, 3]], old.class_embed.weight[[2, 0, 3]])
    assert torch.equal(new.query_embed.weight[:10], old.query_embed.weight)
    assert len(new.query_embed.weight.unique(dim=0)) == 25
    assert not new.region_head.weight.any()
    assert "2 of 3 classes" in caplog.text and "Starting fresh: mask head" in caplog.text


def test_base_weights_fill_what_the_first_file_lacks(ours, tmp_path):
    base, path = ours
    backbone, target = scrambled(tiny_model()).network.backbone, tiny_model()
    torch.save(backbone.state_dict(), tmp_path / "backbone.pth")
    load_weights(target, [read_weights(str(p)) for p in (tmp_path / "backbone.pth", path)], CLASSES)
    torch.testing.assert_close(target.network.backbone.state_dict(), backbone.state_dict())
    torch.testing.assert_close(
        target.network.transformer.state_dict(), base.network.transformer.state_dict()
    )


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (
            lambda state: state.pop("network.backbone.res3.0.conv1.norm.running_var"),
            "running_var is missing",
        ),
        (
            lambda state: state.update({"network.input_proj.bias": torch.ones(3)}),
            r"is \[3\], not \[64\]",
        ),
        (
            lambda state: state.update({"network.backbone.res4.9.conv1.weight": torch.ones(3)}),
            "no place",
        ),
        (lambda state: [state.clear(), state.update(vit=torch.ones(3))], "Nothing in"),
    ],
)
def test_weights_that_do_not_fit_stop_the_run(ours, damage, cause):
    content = saved(ours[1])
    damage(content["model"])
    torch.save(content, ours[1])
    with pytest.raises(UserError, match=cause):
        load_weights(tiny_model(), [read_weights(str(ours[1]))], CLASSES)


def test_a_command_line_that_contradicts_the_file_is_refused(ours, scenes, tmp_path, capsys):
    settings = TINY | {
        "MODEL.WEIGHTS": ours[1],
        "INPUT.FORMAT": "BGR",
        "OUTPUT_DIR": tmp_path / "run",
    }
    assert "was trained with RGB" in refusal(capsys, "train", "--data", scenes, settings)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("name", ["a.pth", "a.pkl"])
def test_opening_runs_no_code(tmp_path, name):
    content = {"model": {}, "extra": Payload(tmp_path / "mark")}
    with (tmp_path / name).open("wb") as file:
        (torch.save if name.endswith("pth") else pickle.dump)(content, file)
    with pytest.raises(UserError, match="could run code"):
        read_weights(str(tmp_path / name))
    assert not (tmp_path / "mark").exists()


def test_damaged_newer_and_missing_files_are_named(ours, tmp_path):
    content = saved(ours[1])
    assert not isinstance(content["detr_d2"]["config"], CfgNode)
    content["detr_d2"]["format_version"] += 1
    torch.save(content, tmp_path / "newer.pth")
    (tmp_path / "cut.pth").write_bytes(ours[1].read_bytes()[:5000])
    for name, cause in [
        ("newer.pth", "Upgrade"),
        ("cut.pth", "damaged"),
        ("no.pth", "no weights file"),
    ]:
        with pytest.raises(UserError, match=cause):
            Predictor(tmp_path / name)


def test_a_full_disk_leaves_the_last_good_checkpoint(ours):
    import resource

    model, path = ours
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        with pytest.raises(UserError, match="disk full"):
            save_checkpoint(path, scrambled(model), {})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]
