import logging
import shlex
import shutil

import numpy as np
import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import get_cfg
from detectron2.modeling import build_model
from lightly.transforms import SimCLRViewTransform
from matplotlib.cbook import get_sample_data
from PIL import Image
from scipy.stats import ks_2samp
from torchvision.transforms.v2.functional import adjust_hue

from detr_d2.config.loading import find_config
from detr_d2.pretraining.simclr import _diagnose
from detr_d2.pretraining.views import DRAWS, Views, _turn_hue
from tests.tiny import RESNET, SIMCLR, TINY, refusal, run, saved, words

MASK_RCNN = "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x"


def statistics(views):
    chroma = views.amax(1) - views.amin(1)
    return {
        "brightness": views.mean((1, 2, 3)),
        "contrast": views.std((1, 2, 3)),
        "chroma": chroma.mean((1, 2)),
        "tint": (views[:, 0] - views[:, 2]).mean((1, 2)),
        "sharpness": views.diff(dim=3).abs().mean((1, 2, 3)),
        "lean": (views[..., :16] - views[..., -16:]).mean((1, 2, 3)),
    }


@pytest.mark.parametrize("shape", [(96, 112), (160, 70)])
def test_views_have_the_statistics_of_lightlys(shape):
    photo = Image.open(get_sample_data("grace_hopper.jpg")).resize(shape)
    transform = SimCLRViewTransform(48, normalize=None)
    theirs = statistics(torch.stack([transform(photo) for _ in range(1000)]) * 255)
    squares = (
        torch.tensor(np.array(photo.resize((96, 96))))
        .permute(2, 0, 1)
        .float()
        .expand(1000, -1, -1, -1)
    )
    aspects = torch.full((1000,), shape[0] / shape[1])
    ours = statistics(Views(48, 0.08, 1.0, 0.2, 0.5)(squares, aspects, torch.rand(1000, DRAWS)))
    for name in theirs:
        assert (
            ks_2samp(ours[name].round(decimals=2), theirs[name].round(decimals=2)).statistic < 0.1
        ), name
    assert len(ours["brightness"].unique()) > 990  # each image has its own parameters


def test_hue_is_torchvisions():
    image = torch.rand(1, 3, 9, 9)
    torch.testing.assert_close(_turn_hue(image, torch.tensor(-0.15)), adjust_hue(image, -0.15))


def test_diagnostics_tell_learning_from_collapse():
    distinct = torch.randn(200, 64)
    learned, collapsed = (
        _diagnose(distinct.repeat(2, 1)),
        _diagnose(1 + 1e-3 * torch.randn(400, 64)),
    )
    assert learned["view_accuracy"] == 1 and learned["embedding_spread"] > 0.95
    assert collapsed["view_accuracy"] < 0.05 and collapsed["embedding_spread"] < 0.01


def test_a_small_folder_with_a_bad_file_gives_a_backbone_for_both_kinds_of_model(
    scenes, tmp_path, capsys, caplog
):
    photos, backbone = tmp_path / "photos/deep/er", tmp_path / "simclr/backbone.pth"
    photos.mkdir(parents=True)
    for photo in sorted(scenes.glob("val/*.jpg"))[:4]:
        shutil.copy(photo, photos)
    (photos / "bad.jpg").write_text("no image")
    layout = {
        "MODEL.RESNETS.STRIDE_IN_1X1": True,
        "INPUT.FORMAT": "BGR",
        "OUTPUT_DIR": backbone.parent,
    }
    run("pretrain", "--config-file", "simclr_r50", "--images", tmp_path / "photos", SIMCLR, layout)
    output, tensors = capsys.readouterr().out, saved(backbone)["model"]
    for line in ("Skipping 1 unreadable", "bad.jpg", "lowered to 4", "step 4/4", "view_accuracy"):
        assert line in output
    assert tensors["stem.conv1.norm.running_mean"].any() and tensors["stem.conv1.norm.bias"].any()

    cfg = get_cfg()  # plain Detectron2, with the printed overrides
    cfg.merge_from_file(str(find_config(MASK_RCNN)))
    shape = {key: value for key, value in RESNET.items() if key.startswith("MODEL.")}
    cfg.merge_from_list(words(shape) + shlex.split(output.splitlines()[-1])[4:])
    stock = build_model(cfg)
    with caplog.at_level(logging.WARNING):
        DetectionCheckpointer(stock).load(cfg.MODEL.WEIGHTS)
    torch.testing.assert_close(
        dict(stock.backbone.bottom_up.state_dict()), dict(tensors), atol=0, rtol=0
    )
    assert "not used by the model" not in caplog.text

    still = {"MODEL.WEIGHTS": backbone, "SOLVER.BACKBONE_MULTIPLIER": 0}
    run("train", "--data", scenes, TINY, still, OUTPUT_DIR=tmp_path / "detr")
    detector = saved(tmp_path / "detr/model_final.pth")
    assert all(
        torch.equal(detector["model"][f"network.backbone.{k}"], v) for k, v in tensors.items()
    )
    assert detector["detr_d2"]["config"]["INPUT.FORMAT"] == "BGR"
    assert detector["detr_d2"]["config"]["MODEL.RESNETS.STRIDE_IN_1X1"]


@pytest.mark.parametrize("config", ["simclr_r50_adapt", MASK_RCNN])
def test_adapting_keeps_the_statistics_and_the_first_stages(trained, scenes, tmp_path, config):
    start = trained("boxes") / "model_final.pth"
    run(
        "pretrain",
        "--config-file",
        config,
        "--images",
        scenes,
        SIMCLR,
        {"MODEL.WEIGHTS": start},
        OUTPUT_DIR=tmp_path,
    )
    before, after = saved(start)["model"], saved(tmp_path / "backbone.pth")["model"]
    changed = [k for k, v in after.items() if not torch.equal(v, before[f"network.backbone.{k}"])]
    assert changed and not any("norm" in k or k.startswith(("stem", "res2")) for k in changed)
    assert "nearest neighbours" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("overrides", "cause"), [({}, "from scratch"), ({"SOLVER.ACCUMULATE": 2}, "adds no negatives")]
)
def test_settings_that_would_learn_nothing_are_refused(scenes, tmp_path, capsys, overrides, cause):
    assert cause in refusal(
        capsys, "pretrain", "--images", scenes, SIMCLR, overrides, OUTPUT_DIR=tmp_path
    )
