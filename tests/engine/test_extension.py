"""What a Detectron2 user's own script can do."""

import logging

import pytest
import torch
from detectron2.config import CfgNode, get_cfg
from detectron2.data import (
    DatasetCatalog,
    DatasetMapper,
    MetadataCatalog,
    build_detection_test_loader,
    build_detection_train_loader,
)
from detectron2.data import transforms as T
from detectron2.engine import DefaultPredictor, DefaultTrainer, HookBase, PeriodicCheckpointer
from detectron2.evaluation import COCOEvaluator, DatasetEvaluator
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, META_ARCH_REGISTRY, Backbone
from detectron2.utils.visualizer import Visualizer

import detr_d2
from detr_d2.api import make_config
from detr_d2.config.layers import find_config, flatten
from detr_d2.config.loading import update
from detr_d2.data.scenes import write_scenes
from detr_d2.modeling.heads.query_head import QUERY_HEAD_REGISTRY, QueryHead
from detr_d2.modeling.meta_arch import Detr
from detr_d2.recipe.resolve import resolve
from tests.tiny import SIMCLR, TINY, saved


def own_config(name="detr_r50_finetune", settings=TINY):
    cfg = get_cfg()
    detr_d2.add_detr_config(cfg)
    cfg.merge_from_file(str(find_config(name)))
    update(cfg, settings)
    return cfg


@pytest.fixture
def cfg(scenes, tmp_path):
    names = detr_d2.register_dataset("mine", scenes)
    assert names == {"train": "mine_train", "val": "mine_val"}
    cfg = own_config()
    cfg.DATASETS.TRAIN, cfg.DATASETS.TEST = (names["train"],), (names["val"],)
    cfg.OUTPUT_DIR = str(tmp_path)
    return cfg


def fit(kind, cfg, *hooks, resume=False):
    trainer = kind(cfg)
    trainer.register_hooks(list(hooks))
    trainer.resume_or_load(resume=resume)
    return trainer, trainer.train()


def test_our_keys_change_no_stock_default_and_stock_loaders_run(cfg):
    extended = get_cfg()
    detr_d2.add_detr_config(extended)
    assert dict(flatten(get_cfg())).items() <= dict(flatten(extended)).items()
    extended.DATASETS.TRAIN, extended.SOLVER.IMS_PER_BATCH = cfg.DATASETS.TRAIN, 2
    assert len(next(iter(build_detection_train_loader(extended)))) == 2


def test_a_script_trains_what_the_command_does_and_its_config_stays_its_own(cfg, scenes, tmp_path):
    if not torch.cuda.is_available():  # leave MODEL.DEVICE at Detectron2's default, cuda
        settings = {key: value for key, value in TINY.items() if key != "MODEL.DEVICE"}
        datasets, cfg = cfg.DATASETS, own_config(settings=settings | {"OUTPUT_DIR": tmp_path})
        cfg.DATASETS = datasets
    before = cfg.clone()
    trainer, results = fit(detr_d2.DetrTrainer, cfg)
    assert isinstance(trainer, DefaultTrainer) and trainer.cfg.is_frozen() and cfg == before
    assert (trainer.cfg.DATASETS.TEST, trainer.cfg.MODEL.DETR.NUM_CLASSES) == (("mine_val",), 3)
    done = detr_d2.train(scenes, output=tmp_path / "plain", overrides=TINY)
    assert results == done.results == detr_d2.evaluate(done.weights, scenes)
    ours, plain = (saved(folder / "model_final.pth")["model"] for folder in (tmp_path, done.folder))
    torch.testing.assert_close(ours, plain, atol=0, rtol=0)


@pytest.mark.parametrize("task", ["boxes", "masks", "panoptic"])
def test_registered_sets_are_standard(scenes, task):
    name = detr_d2.register_dataset("standard", scenes, task)["val"]
    entry, metadata = DatasetCatalog.get(name)[0], MetadataCatalog.get(name)
    assert metadata.thing_classes[:3] == ["disc", "square", "triangle"]
    rgb = detr_d2.read_image(entry["file_name"])
    things = {key: value for key, value in entry.items() if not key.startswith("pan_seg")}
    assert (Visualizer(rgb, metadata).draw_dataset_dict(things).get_image() != rgb).any()
    stock = get_cfg()
    stock.MODEL.MASK_ON, stock.INPUT.MASK_FORMAT = task != "boxes", "bitmask"
    instances = DatasetMapper(stock)(entry)["instances"]
    assert len(instances) == len(entry["annotations"]) > 0
    assert instances.has("gt_masks") == (task != "boxes")
    assert ("segments_info" in entry) == (task == "panoptic")


def test_detectron2s_own_loader_evaluator_and_predictor_give_what_ours_do(
    trained, cfg, scenes, tmp_path
):
    cfg = own_config(settings={"MODEL.DEVICE": "cpu", "DATALOADER.NUM_WORKERS": 0})
    cfg.MODEL.WEIGHTS, cfg.OUTPUT_DIR = str(trained("boxes") / "model_best.pth"), str(tmp_path)
    cfg.DATASETS.TEST = ("mine_val",)

    class Stock(detr_d2.DetrTrainer):
        @classmethod
        def build_test_loader(cls, cfg, name):
            return build_detection_test_loader(cfg, name)

        @classmethod
        def build_evaluator(cls, cfg, name):
            return COCOEvaluator(name, output_dir=cfg.OUTPUT_DIR)

    ours = detr_d2.DetrTrainer.evaluate(cfg)["bbox"]["AP"]
    assert ours > 5 and Stock.evaluate(cfg)["bbox"]["AP"] == pytest.approx(ours, abs=0.01)

    photo = min(scenes.glob("val/*.jpg"))
    stock = DefaultPredictor(resolve(cfg, "evaluate").cfg)(detr_d2.read_image(photo)[:, :, ::-1])
    raw = {"threshold": 0, "calibrated": False, "one_per_object": False}
    expected = detr_d2.Predictor(cfg.MODEL.WEIGHTS, **raw)(photo)
    torch.testing.assert_close(stock["instances"].scores, expected["instances"].scores)


def test_own_keys_hooks_augmentations_and_evaluators_are_used(cfg, tmp_path):
    cfg.MINE = CfgNode({"SHADE": 77})
    shades = []

    class Counter(HookBase):
        steps = 0

        def after_step(self):
            self.steps += 1

        def state_dict(self):
            return {"steps": self.steps}

        def load_state_dict(self, state):
            self.steps = state["steps"]

    class Images(DatasetEvaluator):
        def reset(self):
            self.count = 0

        def process(self, inputs, outputs):
            self.count += len(outputs)

        def evaluate(self):
            return {"images": self.count}

    class Trainer(detr_d2.DetrTrainer):
        @classmethod
        def build_mapper(cls, cfg, is_train):
            paint = T.ColorTransform(lambda image: image * 0 + cfg.MINE.SHADE)
            return detr_d2.DetrDatasetMapper(cfg, is_train, extra_augmentations=[paint])

        @classmethod
        def build_model(cls, cfg):
            model = super().build_model(cfg)
            model.register_forward_pre_hook(lambda _, x: shades.extend(x[0][0]["image"].unique()))
            return model

        @classmethod
        def build_evaluator(cls, cfg, name):
            return Images()

    cfg.TEST.LOSS_IMAGES = 0
    _, results = fit(Trainer, cfg, Counter())
    assert results == {"images": 10} and set(map(int, shades)) == {77}
    assert saved(tmp_path / "model_best.pth")["detr_d2"]["score_threshold"] is not None
    cfg.SOLVER.MAX_ITER = 6
    fit(Trainer, cfg, counter := Counter(), resume=True)
    assert counter.steps == 6


def test_own_loaders_mappers_optimizers_and_schedulers_are_used(cfg):
    class StockLoader(detr_d2.DetrTrainer):
        @classmethod
        def build_train_loader(cls, cfg):
            return build_detection_train_loader(cfg)

        @classmethod
        def build_optimizer(cls, cfg, model):
            return torch.optim.Adam(model.parameters(), cfg.SOLVER.BASE_LR)

        @classmethod
        def build_lr_scheduler(cls, cfg, optimizer):
            return torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

    class StockMapper(detr_d2.DetrTrainer):
        @classmethod
        def build_mapper(cls, cfg, is_train):
            return DatasetMapper(cfg, is_train)

    cfg.MODEL.MASK_ON, cfg.INPUT.MASK_FORMAT = True, "bitmask"
    trainer, _ = fit(StockLoader, cfg)
    rates = [rate for rate, _ in trainer.storage.history("lr").values()]
    assert rates == pytest.approx([1e-4, 5e-5, 2.5e-5, 1.25e-5])
    cfg.OUTPUT_DIR += "/mapper"
    assert "segm" in fit(StockMapper, cfg)[1]


@META_ARCH_REGISTRY.register()
class PenalisedDetr(Detr):
    def __init__(self, cfg):
        super().__init__(cfg)
        self.fc = torch.nn.Linear(1, 1)

    def forward(self, samples):
        outputs = super().forward(samples)
        if self.training:
            outputs["penalty"] = (self.fc.bias - 9).square().sum()
            detr_d2.get_step_context().scalars["bias"] = self.fc.bias[0]
        return outputs


def test_an_own_model_trains_every_loss_and_resumes(cfg):
    cfg.MODEL.META_ARCHITECTURE, cfg.SOLVER.MAX_ITER = "PenalisedDetr", 3
    first, _ = fit(detr_d2.DetrTrainer, cfg)
    biases = [value for value, _ in first.storage.history("bias").values()]
    assert biases[0] < biases[1] < biases[2]
    cfg.SOLVER.MAX_ITER = 4
    second, _ = fit(detr_d2.DetrTrainer, cfg, resume=True)
    assert second.storage.history("bias").latest() == first.model.fc.bias.item()


@BACKBONE_REGISTRY.register()
class Patches(Backbone):
    def __init__(self, cfg, _):
        super().__init__()
        self.linear = torch.nn.Conv2d(3, cfg.MODEL.PATCHES.WIDTH, 16, 16)

    def forward(self, images):
        return {"patches": self.linear(images)}

    def output_shape(self):
        return {"patches": ShapeSpec(channels=self.linear.out_channels, stride=16)}


def test_an_own_backbone_with_its_own_keys_trains_and_predicts(trained, scenes, tmp_path):
    config = tmp_path / "mine.yaml"
    config.write_text(
        "_BASE_: detr_r50_finetune\nMODEL: {BACKBONE: {NAME: Patches}, PATCHES: {WIDTH: 24}}"
    )
    base = {"MODEL.BASE_WEIGHTS": trained("boxes") / "model_best.pth"}
    done = detr_d2.train(scenes, config=config, output=tmp_path / "run", overrides=TINY | base)
    predictor = detr_d2.Predictor(done.weights, threshold=0)
    assert predictor.model.network.backbone.linear.out_channels == 24
    assert len(predictor(min(scenes.glob("val/*.jpg")))["instances"]) == 10


@pytest.mark.parametrize(
    ("base", "values", "expected"),
    [
        ("detr_r50_finetune", {"MAX_ITER": 10000, "STEPS": (2000,)}, (10000, (2000,), 300)),
        ("detr_r50_finetune", {"MAX_ITER": 2000, "WARMUP_ITERS": 1000}, (2000, (1600,), 1000)),
        ("detr_r50_finetune", {"EPOCHS": 50}, (150, (120,), 4)),
        ("detr_r50", {"EPOCHS": 50}, (150, (100,), 0)),
        ("detr_r50", {"STEPS": (2000,)}, (554400, (2000,), 0)),
        ("COCO-Detection/faster_rcnn_R_50_FPN_1x", {"MAX_ITER": 900}, (900, (600, 800), 90)),
    ],
)
def test_a_value_means_the_same_in_yaml_on_the_command_line_and_in_python(
    scenes, tmp_path, base, values, expected
):
    common = {"MODEL.WEIGHTS": "", "MODEL.BASE_WEIGHTS": "", "SOLVER.IMS_PER_BATCH": 4}
    common["DATASETS.SOURCES"] = (str(scenes),)
    dotted = {f"SOLVER.{key}": value for key, value in values.items()}
    lines = "".join(f"\n  {key}: {value}" for key, value in values.items())
    (tmp_path / "mine.yaml").write_text(f"_BASE_: {base}\nSOLVER:{lines}")
    for cfg in (
        make_config(tmp_path / "mine.yaml", common),
        make_config(base, common | {key: str(value) for key, value in dotted.items()}),
        own_config(base, common | dotted),
    ):
        solver = resolve(cfg, "train").cfg.SOLVER
        assert expected == (solver.MAX_ITER, solver.STEPS, solver.WARMUP_ITERS)


def test_the_functions_are_quiet_and_leave_the_callers_logging_alone(
    scenes, tmp_path, capfd, caplog
):
    handler, logger = logging.NullHandler(), logging.getLogger("detr_d2")
    logger.addHandler(handler)
    before = list(logger.handlers), logger.level, logger.propagate
    backbone = detr_d2.pretrain(
        scenes, config="simclr_r50", output=tmp_path / "a", overrides=SIMCLR
    )
    done = detr_d2.train(scenes, weights=backbone.weights, output=tmp_path / "b", overrides=TINY)
    with pytest.raises(detr_d2.UserError, match="no test split"):
        detr_d2.evaluate(done.weights, scenes, split="test")
    assert (logger.handlers, logger.level, logger.propagate) == before
    logger.removeHandler(handler)
    assert capfd.readouterr() == ("", "") and not caplog.records
    assert "step 1/4" in (done.folder / "log.txt").read_text()


def test_a_simclr_trainer_takes_hooks_too(scenes, tmp_path):
    losses = []

    class Watch(HookBase):
        def after_step(self):
            losses.append(self.trainer.storage.latest()["loss_ntxent"][0])

    cfg = own_config("simclr_r50", SIMCLR | {"DATASETS.UNLABELED": scenes, "OUTPUT_DIR": tmp_path})
    fit(detr_d2.SimCLRTrainer, cfg, Watch())
    assert len(losses) == 4 and (tmp_path / "backbone.pth").exists()


def test_detectron2s_checkpoint_tools_load_into_the_run_and_keep_it_resumable(cfg, trained):
    weights = trained("boxes") / "model_final.pth"
    cfg.MODEL.DETR.NOVELTY_FILTER = True  # as the weights have one
    trainer = detr_d2.DetrTrainer(cfg, {"SOLVER.BASE_LR": 0, "DATASETS.TEST": ()})
    trainer.checkpointer.load(weights)
    trainer.register_hooks([PeriodicCheckpointer(trainer.checkpointer, 1)])
    assert trainer.train() == {}
    folder = trainer.folder.path
    torch.testing.assert_close(saved(folder / "model_final.pth")["model"], saved(weights)["model"])
    trainer.checkpointer.save("model_0000003")
    assert saved(folder / "model_0000003.pth")["training"]["iteration"] == 3


def test_a_registered_sets_own_fields_reach_the_mapper(cfg):
    dicts, seen = DatasetCatalog.get("mine_train"), set()
    for entry in dicts:
        entry["site"], entry["annotations"][0]["depth"] = "north", 2.5
    DatasetCatalog.register("with_fields", lambda: dicts)
    MetadataCatalog.get("with_fields").thing_classes = ["disc", "square", "triangle"]

    class Trainer(detr_d2.DetrTrainer):
        @classmethod
        def build_mapper(cls, cfg, is_train):
            def mapper(entry):
                seen.add((entry["site"], entry["annotations"][0]["depth"]))
                return detr_d2.DetrDatasetMapper(cfg, is_train)(entry)

            return mapper

    Trainer(cfg, {"DATASETS.TRAIN": "with_fields", "DATASETS.TEST": ()}).train()
    assert seen == {("north", 2.5)}


def test_a_trained_model_is_never_tested_on_its_images_whatever_the_config(cfg, trained, tmp_path):
    write_scenes(tmp_path / "new", 12, seed=7, size=(64, 96))
    names = detr_d2.register_dataset("new", tmp_path / "new")
    cfg.DATASETS.TRAIN, cfg.MODEL.WEIGHTS = (
        (names["train"],),
        str(trained("boxes") / "model_best.pth"),
    )
    trainer, results = fit(detr_d2.DetrTrainer, cfg)
    assert trainer.test(cfg, trainer.final_model)["bbox"]["AP"] == results["bbox"]["AP"]
    for config in (cfg, trainer.cfg.clone()):
        config.defrost()
        config.DATASETS.TEST = (names["train"],)
        with pytest.raises(detr_d2.UserError, match="trained on every image"):
            trainer.test(config, trainer.final_model)


def test_a_split_named_in_yaml_is_one_of_the_data(trained, scenes, tmp_path):
    (tmp_path / "mine.yaml").write_text("_BASE_: detr_r50_finetune\nDATASETS: {TEST: [test]}")
    with pytest.raises(detr_d2.UserError, match="no test split"):
        detr_d2.evaluate(trained("boxes") / "model_best.pth", scenes, config=tmp_path / "mine.yaml")


@QUERY_HEAD_REGISTRY.register()
class Depth(QueryHead):
    def __init__(self, cfg):
        super().__init__()
        self.linear = torch.nn.Linear(cfg.MODEL.DETR.HIDDEN_DIM, 1)

    def losses(self, output, images, queries, samples):
        return {"depth": self.linear(output.states[-1, images, queries]).square().mean()}

    def predict(self, output, images, queries, instances):
        instances.depth = self.linear(output.states[-1, images, queries])[:, 0]


def test_a_named_head_is_trained_saved_and_predicts(cfg, scenes, tmp_path):
    cfg.MODEL.DETR.QUERY_HEADS = ("Depth",)
    trainer, _ = fit(detr_d2.DetrTrainer, cfg)
    predictor = detr_d2.Predictor(tmp_path / "model_final.pth", threshold=0)
    assert trainer.storage.history("depth").latest() > 0
    assert (
        predictor.model.network.Depth.linear.bias == trainer.final_model.network.Depth.linear.bias
    )
    assert predictor(min(scenes.glob("val/*.jpg")))["instances"].depth.shape == (10,)
