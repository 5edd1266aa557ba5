import pickle
import shutil

import pytest
import torch
import yaml
from detectron2.config import CfgNode, get_cfg

from detr_d2 import UserError, add_detr_config
from detr_d2.config.layers import SHIPPED, find_config
from detr_d2.config.provenance import with_user_keys
from detr_d2.recipe.resolve import resolve


def build_config(path=SHIPPED / "detr_r50_finetune.yaml"):
    cfg = get_cfg()
    add_detr_config(cfg)
    cfg.merge_from_file(str(path))
    return cfg


def get_user_keys(cfg):
    return set(with_user_keys(cfg).USER_KEYS)


@pytest.mark.parametrize("name", ["detr_r50_masks", "COCO-Detection/retinanet_R_50_FPN_1x"])
def test_shipped_and_stock_files_have_no_explicit_values(name):
    assert not get_user_keys(build_config(find_config(name)))


@pytest.mark.parametrize(
    "copy_config", [CfgNode.clone, with_user_keys, lambda cfg: pickle.loads(pickle.dumps(cfg))]
)
def test_a_copy_has_the_same_explicit_keys_and_is_independent(copy_config):
    cfg = build_config()
    cfg.SOLVER.BASE_LR = cfg.SOLVER.BASE_LR
    copy = copy_config(cfg)
    copy["SOLVER"]["GAMMA"] = cfg.SOLVER.GAMMA
    assert get_user_keys(copy) == {"SOLVER.BASE_LR", "SOLVER.GAMMA"}
    assert get_user_keys(cfg) == {"SOLVER.BASE_LR"}


def test_changes_without_a_recorded_assignment_are_explicit():
    cfg = get_cfg()
    cfg.SOLVER.MOMENTUM = 0.5
    add_detr_config(cfg)
    cfg.merge_from_file(str(SHIPPED / "detr_r50.yaml"))
    cfg.MODEL.PIXEL_MEAN[0] = 1.0
    cfg.SOLVER.update(GAMMA=0.7)
    assert get_user_keys(cfg) == {"SOLVER.MOMENTUM", "MODEL.PIXEL_MEAN", "SOLVER.GAMMA"}


def test_a_shipped_file_resets_only_the_keys_that_it_sets():
    cfg = build_config()
    cfg.SOLVER.BASE_LR, cfg.SOLVER.MOMENTUM = 0.5, 0.9
    cfg.merge_from_file(str(SHIPPED / "detr_r50.yaml"))
    assert get_user_keys(cfg) == {"SOLVER.MOMENTUM"}


def test_a_copy_of_a_shipped_file_is_explicit_once_it_is_edited(tmp_path):
    shutil.copytree(SHIPPED, tmp_path / "configs")
    path = tmp_path / "configs/detr_r101.yaml"
    assert not get_user_keys(build_config(path))
    path.write_text(path.read_text().replace("DEPTH: 101", "DEPTH: 152"))
    assert get_user_keys(build_config(path)) == {"MODEL.WEIGHTS", "MODEL.RESNETS.DEPTH"}


def test_detectron2_still_merges_added_sections_and_python_expressions(tmp_path):
    cfg = build_config()
    cfg.MINE = CfgNode({"INNER": {"WIDTH": 1}})
    path = tmp_path / "own.yaml"
    path.write_text("MINE: {INNER: {WIDTH: 2}}\nSEED: !!python/object/apply:eval ['1 - 1']")
    cfg.merge_from_file(str(path))
    assert cfg.MINE.INNER.WIDTH == 2 and get_user_keys(cfg) == {"MINE.INNER.WIDTH", "SEED"}


def test_all_values_of_a_config_that_was_loaded_from_a_dump_are_explicit():
    cfg = CfgNode(yaml.safe_load(build_config().dump()))
    assert {"SOLVER.BASE_LR", "SOLVER.MOMENTUM"} <= get_user_keys(cfg)


def test_only_the_default_device_falls_back_to_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    cfg = build_config()
    assert (cfg.MODEL.DEVICE, with_user_keys(cfg).MODEL.DEVICE) == ("cuda", "cpu")
    cfg.MODEL.DEVICE = "cuda"
    with pytest.raises(UserError, match="no CUDA GPU"):
        resolve(cfg, "train")
