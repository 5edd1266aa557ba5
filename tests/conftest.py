import hypothesis
import numpy as np
import pytest
import torch

from detr_d2.data.scenes import write_scenes
from tests.tiny import TINY, run

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

LEARNING = {
    "SOLVER.MAX_ITER": 60,
    "SOLVER.IMS_PER_BATCH": 2,
    "SOLVER.BASE_LR": 1e-3,
    "SOLVER.CLASS_HEAD_MULTIPLIER": 5,
    "SOLVER.BACKBONE_MULTIPLIER": 0.1,
    "INPUT.RANDOM_FLIP": "none",
    "MODEL.DETR.NOVELTY_FILTER": True,
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    np.random.seed(0)


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """All have one layout, which is as much as a tiny DETR can learn from scratch in seconds."""
    folder = tmp_path_factory.mktemp("scenes")
    write_scenes(folder / "train", 12, seed=1, size=(64, 96), layout=197)
    write_scenes(folder / "val", 10, seed=2, size=(64, 96), layout=197)
    return folder


@pytest.fixture(scope="session")
def teacher(tmp_path_factory):
    """The settings that name a tiny random DINOv2."""
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = Dinov2Config(**shape, image_size=32, patch_size=8, initializer_range=0.2)
    Dinov2Model(config).save_pretrained(folder := tmp_path_factory.mktemp("teacher"))
    return {"MODEL.TEACHER.WEIGHTS": folder, "MODEL.TEACHER.INPUT_SIZE": 48}


@pytest.fixture(scope="session")
def trained(scenes, tmp_path_factory):
    """trained(task) is the folder of a short run of a tiny model that finds the shapes."""
    folders = {}

    def folder_of(task):
        if task not in folders:
            folders[task] = tmp_path_factory.mktemp(task)
            switches = {"MODEL.MASK_ON": task == "masks", "MODEL.PANOPTIC_ON": task == "panoptic"}
            settings = TINY | switches | {"MODEL.DETR.PANOPTIC_THRESHOLD": 0.0}
            if task == "boxes":
                settings |= LEARNING
            else:
                settings |= {"MODEL.WEIGHTS": folder_of("boxes") / "model_final.pth"}
            run("train", "--data", scenes, settings, OUTPUT_DIR=folders[task])
        return folders[task]

    return folder_of
