import pytest
import torch
import torch.nn.functional as F
from detectron2.engine.hooks import CallbackHook

import detr_d2
from detr_d2.api import make_config
from detr_d2.config.layers import RECIPES
from detr_d2.config.loading import load_config
from detr_d2.engine import novelty_fit
from detr_d2.evaluation.run_files import RunFiles
from detr_d2.files import read_json
from detr_d2.modeling.heads.novelty_filter import NoveltyFilter, Regions
from tests.data.test_negatives import write_empty_scenes
from tests.tiny import TINY, run, saved

KINDS = torch.eye(200)[:4]


ENABLED = {"MODEL.DETR.NOVELTY_FILTER": True}


def regions_of(kinds):
    features = F.normalize(KINDS[kinds] + 0.02 * torch.randn(len(kinds), 200))
    return Regions(features, torch.rand(len(kinds)))


def penalties(novelty_filter, kind, label):
    logits = 20.0 * F.one_hot(torch.full([50], label), 4)
    revised = novelty_filter(logits, regions_of(torch.full([50], kind)))
    assert torch.equal(revised[:, :3], logits[:, :3])
    return revised[:, 3]


def test_it_doubts_strangers_but_no_class_however_rare():
    novelty_filter, labels = NoveltyFilter(200, 3), torch.tensor([0] * 300 + [1] * 3)
    assert not penalties(novelty_filter, kind=3, label=0).any()
    novelty_filter.fit(regions_of(labels), labels, torch.arange(len(labels)))
    assert penalties(novelty_filter, kind=3, label=0).tolist() == [3] * 50
    for label in range(3):  # the last has no example at all
        assert penalties(novelty_filter, label, label).mean() < 0.1


def test_negatives_add_to_the_doubt_of_their_like_and_spare_the_objects():
    novelty_filter, labels = NoveltyFilter(200, 3), torch.zeros(40, dtype=torch.long)
    novelty_filter.fit(regions_of(labels), labels, torch.arange(40))
    kinds = torch.tensor([0] * 40 + [3] * 20)
    novelty_filter.fit_negatives(regions_of(kinds).features, kinds == 3, torch.arange(60))
    assert penalties(novelty_filter, kind=3, label=0).min() > 6
    assert penalties(novelty_filter, kind=0, label=0).mean() < 0.1


@pytest.mark.parametrize("with_negatives", [False, True])
def test_a_run_fits_its_negatives(trained, scenes, tmp_path, with_negatives):
    start = {"MODEL.WEIGHTS": trained("boxes") / "model_best.pth", "SOLVER.MAX_ITER": 1}
    write_empty_scenes(tmp_path / "empty", 6)
    flags = ["--negatives", tmp_path / "empty"] * with_negatives
    run("train", "--data", scenes, *flags, TINY | start | ENABLED, OUTPUT_DIR=tmp_path / "run")
    tensors = saved(tmp_path / "run/model_final.pth")["model"]
    (weight,) = (tensor for name, tensor in tensors.items() if name.endswith("negatives_weight"))
    assert bool(weight.any()) == with_negatives


def test_objects_that_are_all_alike_give_finite_scores():
    novelty_filter, labels = NoveltyFilter(200, 3), torch.zeros(30, dtype=torch.long)
    same = Regions(KINDS[labels], torch.ones(30))
    novelty_filter.fit(same, labels, torch.arange(30))
    assert not novelty_filter(torch.zeros(30, 4), same).any()


def test_a_run_fits_it_and_other_photos_then_score_lower(trained, scenes, tmp_path):
    def lost_logits(photos):
        scores = [
            torch.stack([one["instances"].scores[0] for one in predictor(photos)]).logit()
            for predictor in (without, default)
        ]
        return float((scores[0] - scores[1]).median())

    weights, options = trained("boxes") / "model_best.pth", {"threshold": 0, "calibrated": False}
    default = detr_d2.Predictor(weights, **options)
    without = detr_d2.Predictor(weights, novelty_filter=False, **options)
    assert lost_logits(write_empty_scenes(tmp_path / "empty", 6)) > 1
    assert lost_logits(list(scenes.glob("val/*.jpg"))) < 0.3


@pytest.mark.parametrize("name", RECIPES)
def test_no_shipped_config_has_it_as_it_costs_recall_in_another_light(name):
    assert not load_config(name).MODEL.DETR.NOVELTY_FILTER


def test_a_checkpoint_without_it_scores_as_before(trained, scenes, tmp_path):
    checkpoint = saved(trained("boxes") / "model_best.pth")
    checkpoint["model"] = {k: v for k, v in checkpoint["model"].items() if "novelty" not in k}
    del checkpoint["detr_d2"]["config"]["MODEL.DETR.NOVELTY_FILTER"]
    torch.save(checkpoint, tmp_path / "old.pth")
    detr_d2.evaluate(tmp_path / "old.pth", scenes, output=tmp_path / "old")
    off = {"MODEL.DETR.NOVELTY_FILTER": False}
    weights = trained("boxes") / "model_best.pth"
    detr_d2.evaluate(weights, scenes, output=tmp_path / "off", overrides=off)
    old, new = (
        tmp_path / name / "inference/coco_instances_results.json" for name in ("old", "off")
    )
    assert read_json(old) == read_json(new)


def test_an_evaluation_whose_fit_was_interrupted_is_made_on_resuming(scenes, tmp_path, monkeypatch):
    fits = []

    def interrupted_once(cfg, model, labelled):
        fits.append(len(fits))
        if fits == [0]:
            raise KeyboardInterrupt

    monkeypatch.setattr(novelty_fit, "fit_novelty_filter", interrupted_once)
    options, settings = {"output": tmp_path, "resume": True}, TINY | {"TEST.EVALUATIONS": 2}
    with pytest.raises(KeyboardInterrupt):
        detr_d2.train(scenes, **options, overrides=settings | ENABLED)
    detr_d2.train(scenes, **options, overrides=settings)  # a resumed run keeps the filter
    assert list(RunFiles.read(tmp_path).history["bbox/AP"]) == [2, 4] and len(fits) == 3


def test_it_is_off_between_evaluations(trained, scenes, tmp_path):
    start = {"MODEL.WEIGHTS": trained("boxes") / "model_best.pth", "SOLVER.MAX_ITER": 2}
    cfg = make_config("detr_r50_finetune", TINY | start | ENABLED, None, tmp_path, scenes)
    trainer, states = detr_d2.DetrTrainer(cfg), []
    mean = trainer.final_model.network.novelty_filter.mean
    trainer.register_hooks([CallbackHook(after_step=lambda _: states.append(bool(mean.any())))])
    trainer.train()
    assert states == [False, True]
