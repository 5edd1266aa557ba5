from types import SimpleNamespace

import numpy as np
import pytest

from detr_d2.config.loading import load_config
from detr_d2.data.datasets.loading import Records
from detr_d2.data.samplers import detection_sampler
from detr_d2.recipe.from_data import plan_repeats, plan_sizes


@pytest.mark.parametrize(
    ("sides", "given", "size", "dilation"),
    [
        ([300] * 10, {}, 320, 1),
        ([300] * 8 + [40] * 2, {}, 320, 2),
        ([300] * 8 + [40] * 2, {"MODEL.RESNETS.RES5_DILATION": 1}, 320, 1),
        ([51] * 10, {}, 640, 1),
        ([8] * 10, {}, 800, 1),
        ([51] * 10, {"INPUT.MIN_SIZE_TRAIN": 240}, 240, 2),
    ],
)
def test_size_and_dilation_follow_the_objects(sides, given, size, dilation):
    shapes = np.stack([sides, sides], axis=1)
    records = SimpleNamespace(image_sizes=np.array([[1500, 1000]]), counts=[10], box_sizes=shapes)
    cfg = load_config("detr_r50_finetune", given)
    plan_sizes(cfg, records)
    assert (size, dilation) == (cfg.INPUT.MIN_SIZE_TEST, cfg.MODEL.RESNETS.RES5_DILATION or 1)
    assert size in cfg.INPUT.MIN_SIZE_TRAIN


@pytest.mark.parametrize(("rare_images", "turns"), [(5, 3), (60, 1)])
def test_only_images_of_a_rare_class_come_more_often(rare_images, turns):
    box = {"bbox": [0, 0, 5, 5], "iscrowd": 0}
    classes = [[0, 0]] * 90 + [[1]] * rare_images + [[]] * 5
    records = Records(
        [
            {"width": 9, "height": 9, "annotations": [box | {"category_id": k} for k in labels]}
            for labels in classes
        ]
    )
    epoch = 95 + turns * rare_images
    cfg = load_config("detr_r50_finetune", {"SOLVER.MAX_ITER": epoch, "SOLVER.IMS_PER_BATCH": 1})
    plan_repeats(cfg, records)
    seen = [step[0].image for step in detection_sampler(cfg, records, 1).batches(0, 0, 1)]
    assert np.bincount(seen).tolist() == [1] * 90 + [turns] * rare_images + [1] * 5
