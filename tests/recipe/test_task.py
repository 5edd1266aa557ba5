import pytest

from detr_d2 import Predictor
from detr_d2.config.keys import default_config
from detr_d2.config.layers import SHIPPED
from detr_d2.config.loading import load_config, update
from detr_d2.modeling.heads.crop_mask_head import CropMaskHead
from detr_d2.modeling.heads.mask_head import MaskHead
from detr_d2.recipe.resolve import resolve
from tests.tiny import ROOT, TINY, run

FORMAT1 = ROOT / "tests/checkpoint/format1"


@pytest.fixture
def settings(scenes):
    return TINY | {"DATASETS.SOURCES": [str(scenes)], "SOLVER.MAX_ITER": 100}


def resolved(cfg):
    cfg = resolve(cfg, "train").cfg.clone()
    cfg.defrost()
    cfg.DATASETS.TRAIN = cfg.DATASETS.TEST = ()  # each is registered under a new name
    return cfg


@pytest.mark.parametrize(
    ("config", "key", "value", "dedicated"),
    [
        ("detr_r50_finetune", "MODEL.MASK_ON", True, "detr_r50_masks_finetune"),
        ("detr_r50_finetune", "MODEL.PANOPTIC_ON", True, "detr_r50_panoptic_finetune"),
        ("detr_r50_masks_finetune", "MODEL.PANOPTIC_ON", True, "detr_r50_panoptic_finetune"),
        ("detr_r50_masks_finetune", "MODEL.MASK_ON", False, "detr_r50_finetune"),
    ],
)
def test_a_key_gives_the_recipe_of_the_dedicated_config(settings, config, key, value, dedicated):
    by_key = resolved(load_config(config, settings | {key: value}))
    assert by_key == resolved(load_config(dedicated, settings))


def test_in_a_script_too_and_the_users_values_stay(settings):
    cfg = default_config()
    cfg.merge_from_file(str(SHIPPED / "detr_r50_finetune.yaml"))
    update(cfg, settings | {"MODEL.MASK_ON": True, "MODEL.DETR.DICE_WEIGHT": 3})
    cfg = resolved(cfg)
    assert (cfg.MODEL.DETR.DICE_WEIGHT, cfg.MODEL.DETR.FOCAL_WEIGHT) == (3, 10)
    assert (cfg.INPUT.MOSAIC.PROB, cfg.SOLVER.STEPS) == (0.6, (60, 85))


def test_the_papers_config_keeps_its_losses(settings):
    detr = resolved(load_config("detr_r50", settings | {"MODEL.MASK_ON": True})).MODEL.DETR
    assert (detr.DICE_WEIGHT, detr.FOCAL_WEIGHT, detr.CROWD_SIZE) == (1, 1, 0)
    assert not (detr.BOX_REFINER or detr.CROP_MASK_HEAD)


@pytest.mark.parametrize(
    ("choice", "head"), [({}, MaskHead), ({"MODEL.DETR.CROP_MASK_HEAD": True}, CropMaskHead)]
)
def test_a_trained_mask_head_goes_on_unless_the_other_is_asked_for(choice, head, tmp_path):
    settings = {"MODEL.WEIGHTS": FORMAT1 / "masks.pth", "MODEL.MASK_ON": True}
    settings |= {"SOLVER.MAX_ITER": 1, "INPUT.MIN_SIZE_TEST": 64, "DATASETS.TEST": "()"}
    run("train", "--data", FORMAT1 / "data", settings | choice, OUTPUT_DIR=tmp_path)
    network = Predictor(tmp_path / "model_final.pth").model.network
    assert isinstance(network.mask_head, head) and network.box_refiner is not None
