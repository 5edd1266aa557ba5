"""An explicit value is used or rejected, never replaced, however it was specified."""

import shutil
from dataclasses import dataclass, field

import pytest
import torch
import yaml
from detectron2.config import get_cfg

import detr_d2
from detr_d2.config.layers import find_config, flatten
from detr_d2.config.loading import load_config, lookup, update
from detr_d2.data.scenes import write_scenes, write_small_objects
from detr_d2.engine import base_trainer, trainer
from detr_d2.recipe import hardware
from detr_d2.recipe.resolve import resolve
from tests.tiny import ROOT, TINY, run, saved

FORMAT1 = ROOT / "tests/checkpoint/format1"
STOCK = "COCO-Detection/faster_rcnn_R_50_FPN_1x"
SHIPPED_VALUE = object()  # the value that the key has before it is assigned


def list_shipped(keys, prefix=""):
    return {prefix + key: SHIPPED_VALUE for key in keys.split()}


RESNET_SHAPE = list_shipped("STEM_OUT_CHANNELS RES2_OUT_CHANNELS WIDTH_PER_GROUP", "MODEL.RESNETS.")
DETR_SHAPE = list_shipped("HIDDEN_DIM NHEADS DIM_FEEDFORWARD ENC_LAYERS DEC_LAYERS", "MODEL.DETR.")
CONVENTIONS = list_shipped("INPUT.FORMAT MODEL.PIXEL_MEAN MODEL.PIXEL_STD")
CONVENTIONS |= list_shipped("STRIDE_IN_1X1 NORM", "MODEL.RESNETS.")

# By scenario: keys that the recipe changes there, with the explicit value to test.
USED_VALUES = {
    "gpu": {
        "SOLVER.IMS_PER_BATCH": 4,
        "TEST.PRECISION": "fp32",
        "SOLVER.MAX_ITER": 7,
        "SOLVER.WARMUP_ITERS": 1000,
        "SOLVER.STEPS": (5,),
        "INPUT.MIN_SIZE_TRAIN": (800,),
        "INPUT.MIN_SIZE_TEST": 800,
        "INPUT.CANNY.THRESHOLDS": (1, 2),
        "MODEL.RESNETS.RES5_DILATION": 2,
        "DATALOADER.REPEAT_THRESHOLD": 0.001,
        "DATALOADER.NUM_WORKERS": 5,
        **list_shipped("SOLVER.BASE_LR TEST.EVAL_PERIOD DATASETS.TEST"),
    },
    "panoptic": {
        **list_shipped("DICE_WEIGHT FOCAL_WEIGHT PANOPTIC_THRESHOLD", "MODEL.DETR."),
        **list_shipped("SOLVER.ITER_RANGE"),
    },
    "tiles": {
        "INPUT.TILES.SIDE": 0.0,
        "INPUT.TILES.OVERLAP": 0.25,
        "INPUT.TILES.WHOLE_IMAGES": 0.15,
        "TEST.EVALUATIONS": 4,
        **list_shipped("INPUT.MOSAIC.PROB"),
    },
    "unlabeled": {"SELF_TRAINING.START": 0.3, "SELF_TRAINING.SHARE": 0.8},
    "stock": list_shipped("SOLVER.WARMUP_ITERS TEST.DETECTIONS_PER_IMAGE") | {"SEED": 5},
    "weights": list_shipped("NUM_OBJECT_QUERIES CROP_MASK_HEAD", "MODEL.DETR."),
    "resume": {
        "SOLVER.IMS_PER_BATCH": 4,
        "TEST.PRECISION": "fp32",
        "INPUT.PIXEL_RANGE": (0, 4095),
        **list_shipped("SEED SOLVER.BASE_LR SOLVER.ITER_RANGE DATALOADER.SAMPLER_TRAIN"),
    },
    "evaluate": {
        "TEST.PRECISION": "fp32",
        "INPUT.MIN_SIZE_TEST": 800,
        **list_shipped("INPUT.MAX_SIZE_TEST MODEL.MASK_THRESHOLD MODEL.MASK_ON"),
        **list_shipped("NOVELTY_FILTER CLASS_LOSS", "MODEL.DETR."),
    },
    "pretrain": {"SOLVER.IMS_PER_BATCH": 10} | list_shipped("SOLVER.ITER_RANGE"),
    "pretrain_detector": list_shipped("SOLVER.BASE_LR SOLVER.WARMUP_FRACTION SIMCLR.MIN_SCALE"),
}
# The weights or the data make these values impossible.
REJECTED_VALUES = {
    "gpu": {"MODEL.DETR.NUM_CLASSES": 80, "MODEL.DETR.STUFF_CLASSES": (1,)},
    "crowd": list_shipped("MODEL.DETR.NUM_OBJECT_QUERIES"),
    "stock": list_shipped("MODEL.ROI_HEADS.NUM_CLASSES"),
    "weights": RESNET_SHAPE | DETR_SHAPE | CONVENTIONS | {"MODEL.DETR.PROJECTION_DIM": 16},
    "evaluate": list_shipped("HIDDEN_DIM NUM_OBJECT_QUERIES BOX_REFINER", "MODEL.DETR."),
}


@dataclass
class Scenario:
    config: str
    settings: dict = field(default_factory=dict)
    command: str = "train"


class ConfigResolved(Exception):
    """Ends a program before it builds the model. Its argument is the resolved config."""


@pytest.fixture(scope="module")
def scenarios(tmp_path_factory):
    root = tmp_path_factory.mktemp("explicit")
    write_scenes(root / "scenes", 12, seed=1, size=(64, 96))
    write_scenes(root / "unlabeled", 12, seed=2, size=(64, 96), labels=False)
    for name, object_count in {"small": 8, "crowd": 110}.items():
        for seed, split in enumerate(("train", "val")):
            write_small_objects(root / name / split, 1, seed, (360, 480), object_count, across=8)

    checkpoint = saved(FORMAT1 / "masks.pth")
    checkpoint["detr_d2"]["config"] |= {
        "INPUT.FORMAT": "BGR",
        "INPUT.MAX_SIZE_TEST": 900,
        "MODEL.PIXEL_MEAN": [1.0, 2.0, 3.0],
        "MODEL.PIXEL_STD": [1.0, 1.0, 1.0],
        "MODEL.RESNETS.STRIDE_IN_1X1": True,
        "MODEL.RESNETS.NORM": "GN",
        "MODEL.MASK_THRESHOLD": 0.4,
        "MODEL.DETR.CLASS_LOSS": "softmax",
        "MODEL.DETR.NOVELTY_FILTER": True,
        "TEST.PRECISION": "auto",
    }
    torch.save(checkpoint, root / "weights.pth")

    def name_data(name):
        sources = {"DATASETS.SOURCES": (str(root / name),)}
        return {
            "MODEL.WEIGHTS": "",
            "MODEL.BASE_WEIGHTS": "",
            "MODEL.TEACHER.WEIGHTS": "",
        } | sources

    scenes, finetune = name_data("scenes"), "detr_r50_finetune"
    first_run = {"SEED": 3, "SOLVER.BASE_LR": 3e-4, "SOLVER.ITER_RANGE": (1, 1)}
    first_run |= {"TEST.PRECISION": "bf16", "DATALOADER.SAMPLER_TRAIN": "TrainingSampler"}
    first_run |= {"SOLVER.IMS_PER_BATCH": 2, "SOLVER.MAX_ITER": 1, "DATASETS.TEST": ()}
    run("train", TINY | scenes | first_run, OUTPUT_DIR=root / "run")
    shutil.copytree(FORMAT1 / "data", root / "format1")
    with_weights = name_data("format1") | {"MODEL.WEIGHTS": str(root / "weights.pth")}
    unlabeled = {"DATASETS.UNLABELED": (str(root / "unlabeled"),)}
    backbone = {"MODEL.WEIGHTS": str(FORMAT1 / "boxes.pth"), "MODEL.TEACHER.WEIGHTS": ""}
    short_run = {"SOLVER.MAX_ITER": 20}
    return {
        "gpu": Scenario(finetune, scenes | {"INPUT.CANNY.LENGTH": 0.1}),
        "panoptic": Scenario(finetune, scenes | {"MODEL.PANOPTIC_ON": True}),
        "tiles": Scenario("detr_r50_masks_finetune", name_data("small") | {"SOLVER.MAX_ITER": 4}),
        "crowd": Scenario(finetune, name_data("crowd") | {"INPUT.TILES.SIDE": 0.0}),
        "unlabeled": Scenario(finetune, scenes | unlabeled | {"SOLVER.MAX_ITER": 300}),
        "stock": Scenario(STOCK, name_data("crowd") | short_run),
        "weights": Scenario("detr_r50_masks_finetune", with_weights),
        "resume": Scenario(finetune, scenes | {"OUTPUT_DIR": str(root / "run")}),
        "evaluate": Scenario(finetune, with_weights, "evaluate"),
        "pretrain": Scenario("simclr_r50_adapt", unlabeled | backbone, "pretrain"),
        "pretrain_detector": Scenario(finetune, unlabeled | backbone, "pretrain"),
    }


@pytest.fixture(autouse=True)
def stop_after_resolving(scenarios, monkeypatch, tmp_path):
    def resolve_and_stop(*arguments):
        raise ConfigResolved(resolve(*arguments).cfg)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(base_trainer, "resolve", resolve_and_stop)
    monkeypatch.setattr(trainer, "resolve", resolve_and_stop)
    monkeypatch.setattr(hardware, "card_memory", lambda _: 80 * 2**30)
    monkeypatch.setattr(hardware, "_LEAST_BATCHES_AN_EPOCH", 1)


def build_script_config(scenario, config_file=None):
    cfg = get_cfg()
    detr_d2.add_detr_config(cfg)
    cfg.merge_from_file(str(config_file or find_config(scenario.config)))
    update(cfg, scenario.settings | {"MODEL.DEVICE": "cpu"})
    return cfg


def write_config_file(scenario, key, value):
    content = list(value) if isinstance(value, tuple) else value
    for name in reversed(key.split(".")):
        content = {name: content}
    with open("own.yaml", "w") as file:
        yaml.safe_dump({"_BASE_": str(find_config(scenario.config)), **content}, file)
    return file.name


def start_trainer(scenario, cfg, overrides=None):
    if scenario.command == "evaluate":
        update(cfg, overrides or {})
        detr_d2.DetrTrainer.evaluate(cfg)
    else:
        is_pretraining = scenario.command == "pretrain"
        (detr_d2.SimCLRTrainer if is_pretraining else detr_d2.DetrTrainer)(cfg, overrides)


def call_function(scenario, config, overrides):
    options = {"weights": None} if scenario.command == "evaluate" else {"resume": True}
    getattr(detr_d2, scenario.command)(config=config, overrides=overrides, **options)


def set_by_assignment(scenario, key, value):
    cfg = build_script_config(scenario)
    section, _, name = key.rpartition(".")
    setattr(lookup(cfg, section) if section else cfg, name, value)
    start_trainer(scenario, cfg)


def set_in_script_file(scenario, key, value):
    start_trainer(scenario, build_script_config(scenario, write_config_file(scenario, key, value)))


def set_in_function_config(scenario, key, value):
    cfg = build_script_config(scenario)
    cfg.merge_from_list([key, value])
    call_function(scenario, cfg, {})


def set_in_function_file(scenario, key, value):
    overrides = scenario.settings | {"MODEL.DEVICE": "cpu"}
    call_function(scenario, write_config_file(scenario, key, value), overrides)


def set_in_overrides(scenario, key, value):
    start_trainer(scenario, build_script_config(scenario), {key: value})


def set_on_command_line(scenario, key, value):
    command = ["train", "--eval-only"] if scenario.command == "evaluate" else [scenario.command]
    settings = scenario.settings | {"MODEL.DEVICE": "cpu", key: value}
    try:
        run(*command, "--resume", "--config-file", scenario.config, settings)
    except SystemExit as exit_request:
        raise exit_request.__context__ from None


SETTERS = (
    set_by_assignment,
    set_in_script_file,
    set_in_function_config,
    set_in_function_file,
    set_in_overrides,
    set_on_command_line,
)


def capture_config(program, *arguments):
    with pytest.raises(ConfigResolved) as caught:
        program(*arguments)
    return caught.value.args[0]


def list_cases(table):
    return [
        pytest.param(name, key, value, id=f"{name}-{key}")
        for name, values in table.items()
        for key, value in values.items()
    ]


def get_test_value(scenario, key, value):
    return lookup(load_config(scenario.config), key) if value is SHIPPED_VALUE else value


@pytest.mark.parametrize(("name", "key", "value"), list_cases(USED_VALUES))
def test_an_explicit_value_is_used(scenarios, name, key, value):
    scenario = scenarios[name]
    value = get_test_value(scenario, key, value)
    automatic = capture_config(start_trainer, scenario, build_script_config(scenario))
    assert lookup(automatic, key) != value
    for setter in SETTERS:
        assert lookup(capture_config(setter, scenario, key, value), key) == value, setter.__name__


@pytest.mark.parametrize(("name", "key", "value"), list_cases(REJECTED_VALUES))
def test_an_impossible_explicit_value_is_rejected(scenarios, name, key, value):
    scenario = scenarios[name]
    value = get_test_value(scenario, key, value)
    automatic = capture_config(start_trainer, scenario, build_script_config(scenario))
    assert lookup(automatic, key) != value
    for setter in SETTERS:
        with pytest.raises(detr_d2.UserError, match=key):
            setter(scenario, key, value)


@pytest.mark.parametrize("name", ["gpu", "panoptic", "tiles", "crowd", "unlabeled", "stock"])
def test_the_tables_list_every_key_that_the_recipe_changes(scenarios, name):
    cfg = build_script_config(scenarios[name])
    resolved = capture_config(start_trainer, scenarios[name], cfg)
    changed_keys = {key for key, value in flatten(cfg) if lookup(resolved, key) != value}
    listed_keys = {
        key for table in (USED_VALUES, REJECTED_VALUES) for row in table.values() for key in row
    }
    # --data is replaced by the names of its splits.
    assert changed_keys - listed_keys <= {
        "USER_KEYS",
        "RESOLVED",
        "DATASETS.SOURCES",
        "DATASETS.TRAIN",
    }


def test_an_assigned_automatic_value_is_automatic(scenarios):
    scenario = scenarios["gpu"]
    assert (
        capture_config(set_by_assignment, scenario, "SOLVER.IMS_PER_BATCH", 0).SOLVER.IMS_PER_BATCH
        == 8
    )
    resumed = capture_config(set_by_assignment, scenarios["resume"], "TEST.PRECISION", "")
    assert resumed.TEST.PRECISION == "bf16"


def test_explicit_mask_on_false_disables_the_panoptic_config(scenarios):
    scenario = Scenario("detr_r50_panoptic_finetune", scenarios["gpu"].settings)
    model = capture_config(set_by_assignment, scenario, "MODEL.MASK_ON", False).MODEL
    assert not model.MASK_ON and not model.PANOPTIC_ON


def test_explicit_frozen_norm_is_rejected_for_pretraining_from_scratch(scenarios):
    scenario = Scenario(
        "detr_r50", scenarios["pretrain"].settings | {"MODEL.WEIGHTS": ""}, "pretrain"
    )
    assert (
        capture_config(start_trainer, scenario, build_script_config(scenario)).MODEL.RESNETS.NORM
        == "BN"
    )
    with pytest.raises(detr_d2.UserError, match="adapts a trained backbone"):
        set_by_assignment(scenario, "MODEL.RESNETS.NORM", "FrozenBN")
