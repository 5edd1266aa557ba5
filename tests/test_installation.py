"""Detectron2 as `detr-d2 install-detectron2` leaves it."""

import detectron2
import pytest
import torch
from detectron2 import _C, layers
from detectron2.utils.collect_env import collect_env_info

from detr_d2.errors import UserError
from detr_d2.installation import detectron2_package
from tests.tiny import finish, run, start

without_operators = pytest.mark.skipif(
    not _C.__file__.endswith(".py"), reason="this Detectron2 is a full build"
)


@without_operators
@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("box_iou_rotated", lambda boxes: layers.rotated_boxes.pairwise_iou_rotated(boxes, boxes)),
        ("nms_rotated", lambda boxes: layers.nms_rotated(boxes, torch.ones(2), 0.5)),
    ],
)
def test_an_absent_operator_names_itself_and_the_full_build(name, call):
    with pytest.raises(NotImplementedError, match=f"(?s){name} is absent.*--no-build-isolation"):
        call(torch.ones(2, 5))


@without_operators
def test_what_stock_scripts_start_with_works():
    assert "Python files only" in collect_env_info()
    code = "from detectron2 import engine, model_zoo; "
    code += "print(model_zoo.get_config('COCO-Detection/retinanet_R_50_FPN_1x.yaml').MODEL)"
    assert "META_ARCHITECTURE: RetinaNet" in finish(start("-c", code))


def test_an_installed_detectron2_is_left_alone(monkeypatch, capsys):
    monkeypatch.delattr(detectron2_package, "_download_package")
    run("install-detectron2")
    assert detectron2.__file__ in capsys.readouterr().out


def test_a_failed_download_is_one_message(monkeypatch):
    async def fail(*_, **__):
        raise RuntimeError("no route")

    monkeypatch.setattr(detectron2_package, "find_spec", lambda _: None)
    monkeypatch.setattr("rattler.Gateway.query", fail)
    with pytest.raises(UserError, match="conda-forge: no route"):
        detectron2_package.install_detectron2()
