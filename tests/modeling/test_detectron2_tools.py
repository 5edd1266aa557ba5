"""The model under Detectron2's own builder, loaders, trainer, predictor and evaluator."""

import numpy as np
import pytest
import torch
from detectron2 import data, modeling
from detectron2.config import get_cfg
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import DefaultPredictor, DefaultTrainer
from detectron2.evaluation import COCOEvaluator, inference_on_dataset
from detectron2.structures import PolygonMasks
from torch import nn

from detr_d2 import Predictor, UserError, add_detr_config
from detr_d2.checkpoint.description import describe
from detr_d2.checkpoint.writing import save_checkpoint
from detr_d2.data.datasets.records import Category
from detr_d2.data.scenes import draw_scene, write_scenes
from detr_d2.modeling.build import build_model
from detr_d2.modeling.folding import FoldedConv2d
from detr_d2.modeling.heads.query_head import QueryHead
from detr_d2.modeling.inference import run_inference
from tests.tiny import ROOT, sample, tiny_model

SMALL = """MODEL.RESNETS.STEM_OUT_CHANNELS 8 MODEL.RESNETS.RES2_OUT_CHANNELS 16
    MODEL.RESNETS.WIDTH_PER_GROUP 4 MODEL.RESNETS.RES5_DILATION 0 MODEL.DETR.HIDDEN_DIM 64
    MODEL.DETR.DIM_FEEDFORWARD 32 MODEL.DETR.ENC_LAYERS 1 MODEL.DETR.DEC_LAYERS 1
    MODEL.DETR.NUM_OBJECT_QUERIES 10 MODEL.DEVICE cpu INPUT.MIN_SIZE_TRAIN (64,)
    INPUT.MIN_SIZE_TEST 64 INPUT.CROP.ENABLED False SOLVER.IMS_PER_BATCH 2 SOLVER.MAX_ITER 2
    SOLVER.STEPS () SOLVER.AMP.ENABLED False DATALOADER.NUM_WORKERS 0"""


def stock_config(name, settings=""):
    cfg = get_cfg()
    add_detr_config(cfg)
    cfg.merge_from_file(ROOT / "configs" / f"{name}.yaml")
    cfg.merge_from_list([*SMALL.split(), *settings.split()])
    cfg.MODEL.WEIGHTS = ""
    return cfg


@pytest.fixture
def cfg(tmp_path):
    """A mask model on a dataset that the user registered in the usual way."""
    write_scenes(tmp_path, 4, seed=1, size=(64, 96))
    register_coco_instances("stock_scenes", {}, str(tmp_path / "annotations.json"), str(tmp_path))
    cfg = stock_config("detr_r50", "MODEL.MASK_ON True INPUT.MASK_FORMAT bitmask")
    cfg.DATASETS.TRAIN, cfg.DATASETS.TEST, cfg.OUTPUT_DIR = ("stock_scenes",), (), str(tmp_path)
    yield cfg
    data.DatasetCatalog.remove("stock_scenes")
    data.MetadataCatalog.remove("stock_scenes")


@torch.no_grad()
def test_the_panoptic_config_gives_a_panoptic_model_of_its_datasets_classes():
    model = modeling.build_model(
        stock_config("detr_r50_panoptic", "MODEL.DETR.PANOPTIC_THRESHOLD 0.0")
    )
    assert model.is_thing == [True] * 80 + [False] * 53
    model.network.class_embed.bias[100] = 50
    [output] = model.eval()([sample(64, 96, 0)])
    assert len(output["instances"]) == 0
    [segment] = output["panoptic_seg"][1]
    assert (segment["category_id"], segment["isthing"], segment["area"]) == (100, False, 64 * 96)


@pytest.mark.parametrize(
    ("settings", "is_thing"),
    [
        ("MODEL.DETR.NUM_CLASSES 3 MODEL.DETR.STUFF_CLASSES (1,)", [True, False, True]),
        ("MODEL.DETR.NUM_CLASSES 90", [True] * 90),  # so these are not the dataset's classes
        ("MODEL.DETR.NUM_CLASSES 133", [True] * 80 + [False] * 53),
    ],
)
def test_the_config_outranks_the_metadata(settings, is_thing):
    assert modeling.build_model(stock_config("detr_r50_panoptic", settings)).is_thing == is_thing


def test_both_builders_apply_each_technique_once():
    cfg = stock_config(
        "detr_r50",
        "MODEL.MAX_POOL_KERNEL 2 MODEL.FEATURE_ERASING.PROB 1.0 MODEL.DETR.NUM_CLASSES 1 "
        "TEST.CENTER_NMS.ENABLED True",
    )
    samples, results = [sample(128, 128, 2, classes=1)], []
    for build in (modeling.build_model, build_model):
        torch.manual_seed(0)
        model = build(cfg)
        backbone = model.network.backbone
        assert isinstance(backbone.stem.conv1, FoldedConv2d)
        assert backbone.stem.conv1.weight.is_contiguous(memory_format=torch.channels_last)
        assert {m.kernel_size for m in model.modules() if isinstance(m, nn.MaxPool2d)} == {(2, 2)}
        assert (backbone(torch.randn(1, 3, 128, 128))["res5"] == 0).all(1).sum() == 1
        losses, scores = model(samples), model.eval()(samples)[0]["instances"].scores
        assert 0 < len(scores) < 10  # fresh queries predict nearly the same box
        results.append((losses, scores))
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_without_cuda_the_default_device_is_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert modeling.build_model(stock_config("detr_r50", "MODEL.DEVICE cuda")).device.type == "cpu"


def test_default_trainer_is_refused_unless_it_has_its_own_optimizer(cfg, caplog):
    caplog.set_level("INFO", "detectron2")  # or the trainer leaves its own handlers behind

    class WithHooks(DefaultTrainer):
        def build_hooks(self):
            return []

    class WithAdamW(WithHooks):
        @classmethod
        def build_optimizer(cls, cfg, model):
            return torch.optim.AdamW(model.parameters(), cfg.SOLVER.BASE_LR)

    for plain in (DefaultTrainer, WithHooks):
        with pytest.raises(UserError, match=r"detr_d2\.DetrTrainer"):
            plain(cfg)
    DefaultTrainer.build_model(cfg)  # as `--eval-only` does, with no optimizer

    trainer = WithAdamW(cfg)
    assert len(trainer.model.is_thing) == len(
        data.MetadataCatalog.get("stock_scenes").thing_classes
    )
    before = trainer.model.network.mask_head.output.bias.clone()
    trainer.train()
    assert trainer.storage.latest()["loss_dice"][0] > 0
    assert not torch.equal(trainer.model.network.mask_head.output.bias, before)


def test_polygons_and_plain_tensors_train_as_bitmasks_do():
    model = tiny_model({"MODEL.MASK_ON": True, "MODEL.DETR.DROPOUT": 0})
    samples = [sample(64, 96, 2), sample(80, 64, 0)]
    expected, instances = model(samples), samples[0]["instances"]
    samples[1]["instances"].remove("gt_masks")
    boxes = instances.gt_boxes.tensor.int().tolist()
    polygons = PolygonMasks([[[x0, y0, x1, y0, x1, y1, x0, y1]] for x0, y0, x1, y1 in boxes])
    for masks in (instances.gt_masks.tensor, polygons):
        instances.gt_masks = masks
        torch.testing.assert_close(model(samples), expected)


def test_objects_without_masks_train_only_their_boxes():
    model = tiny_model({"MODEL.MASK_ON": True, "MODEL.DETR.DROPOUT": 0})
    samples = [sample(64, 64, 3), sample(64, 64, 1)]
    labelled, alone = model(samples), model(samples[1:])
    samples[0]["instances"].remove("gt_masks")
    partly = model(samples)
    assert partly["loss_bbox"] == labelled["loss_bbox"]
    torch.testing.assert_close(partly["loss_dice"], alone["loss_dice"] / 4)


def test_samples_that_cannot_train_are_named():
    unknown = sample(64, 64, 1)
    unknown["instances"].gt_classes[0] = 3
    for one, cause in [(unknown, "class 3"), ({"image": unknown["image"]}, "no `instances`")]:
        with pytest.raises(UserError, match=cause):
            tiny_model()([one])


def test_default_predictor_gives_what_ours_gives(tmp_path):
    cfg = stock_config("detr_r50", "MODEL.MASK_ON True MODEL.DETR.NUM_CLASSES 2")
    cfg.MODEL.RESNETS.RES5_DILATION = 1
    path, classes = tmp_path / "model.pth", [Category(0, "a"), Category(1, "b")]
    save_checkpoint(path, modeling.build_model(cfg), describe(cfg, classes))
    cfg.MODEL.WEIGHTS = str(path)
    bgr = draw_scene(np.random.default_rng(0), 100, 150)[0]
    stock = DefaultPredictor(cfg)(bgr)["instances"]
    ours = Predictor(path, threshold=0, one_per_object=False, device="cpu")(bgr, "BGR")["instances"]
    torch.testing.assert_close(stock.scores, ours.scores)
    torch.testing.assert_close(stock.pred_boxes.tensor, ours.pred_boxes.tensor)
    assert (stock.pred_masks != torch.stack(list(ours.pred_masks))).sum() <= 2  # rounding


def test_coco_evaluator_takes_dense_and_rle_masks(cfg, tmp_path):
    model = modeling.build_model(cfg).eval()
    loader = data.build_detection_test_loader(cfg, "stock_scenes")
    written = []
    for predict in (model, lambda samples: run_inference(model, samples, rle_masks=True)):
        evaluator = COCOEvaluator("stock_scenes", output_dir=str(tmp_path))
        assert set(inference_on_dataset(predict, loader, evaluator)) == {"bbox", "segm"}
        written.append((tmp_path / "coco_instances_results.json").read_text())
    assert written[0] == written[1] and written[0].count("counts") == 40


class AreaHead(QueryHead):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(64, 1)

    def losses(self, output, images, queries, samples):
        areas = torch.cat([one["instances"].gt_boxes.area() for one in samples])
        predicted = self.linear(output.states[-1, images, queries])[:, 0]
        return {"loss_area": (predicted - areas.log()).abs().sum()}

    def predict(self, output, images, queries, instances):
        instances.pred_areas = self.linear(output.states[-1, images, queries])[:, 0].exp()


def test_a_further_head_takes_one_line():
    model, samples = tiny_model(), [sample(64, 64, 2), sample(64, 96, 1)]
    model.network.area_head = AreaHead()
    model(samples)["loss_area"].backward()
    assert model.network.area_head.linear.bias.grad == -3  # all three areas are underestimated
    assert model.network.query_embed.weight.grad.any()
    assert model.eval()(samples)[1]["instances"].pred_areas.shape == (10,)
