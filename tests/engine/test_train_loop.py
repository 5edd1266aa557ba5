import pytest
import torch

from detr_d2 import UserError
from tests.tiny import sample, step_trainer, tiny_config


def trainer_on(steps, overrides=None):
    cfg = tiny_config({"MODEL.DETR.DROPOUT": 0, "SOLVER.MAX_ITER": len(steps)} | (overrides or {}))
    torch.manual_seed(1)
    return step_trainer(cfg, steps)


def finish(trainer):
    trainer.train(0, trainer.cfg.SOLVER.MAX_ITER)


def snapshot(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def poisoned():
    broken = sample(64, 64, 1) | {"file_name": "broken.jpg"}
    return [broken | {"image": broken["image"] * torch.nan}]


@pytest.mark.parametrize("class_loss", ["softmax", "iou_aware"])
def test_accumulation_equals_one_big_batch(class_loss):
    samples = [sample(64, 96, 5), sample(70, 80, 1), sample(64, 64, 0), sample(48, 90, 0)]
    settings = {"SOLVER.OPTIMIZER": "SGD", "SOLVER.BASE_LR": 1, "MODEL.MASK_ON": True}
    settings |= {"MODEL.DETR.CLASS_LOSS": class_loss, "SOLVER.CLIP_GRADIENTS.CLIP_VALUE": 1}
    whole, split = (trainer_on([samples], settings | {"SOLVER.ACCUMULATE": n}) for n in (1, 2))
    before = snapshot(whole.model)
    finish(whole)
    finish(split)
    after = whole.model.state_dict()
    torch.testing.assert_close(split.model.state_dict(), after, atol=1e-5, rtol=0)
    moved = torch.stack([(after[name] - before[name]).norm() for name in after]).norm()
    assert 0.1 < moved < 1.01  # the whole model's gradient is clipped to 1


def test_multipliers_set_the_size_of_adams_first_step():
    trainer = trainer_on([[sample(64, 64, 3)]], {"SOLVER.CLASS_HEAD_MULTIPLIER": 30})
    before = snapshot(trainer.model)
    finish(trainer)
    moved = {k: (v - before[k]).abs().max().item() for k, v in trainer.model.state_dict().items()}
    assert moved["network.class_embed.weight"] == pytest.approx(3e-3, rel=0.02)
    assert moved["network.bbox_embed.layers.0.weight"] == pytest.approx(1e-4, rel=0.02)
    assert moved["network.backbone.res5.2.conv3.weight"] == pytest.approx(1e-5, rel=0.05)
    assert moved["network.backbone.res2.0.conv1.weight"] == 0


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_model_overfits_one_batch_and_its_average_follows(precision):
    samples = [sample(64, 64, 2), sample(64, 64, 1)]
    amp = {"SOLVER.AMP.ENABLED": True, "SOLVER.AMP.PRECISION": precision, "SOLVER.BASE_LR": 1e-3}
    trainer = trainer_on(
        [samples] * 30, amp | {"SOLVER.EMA_DECAY": 0.9, "MODEL.BACKBONE.FREEZE_AT": 5}
    )
    finish(trainer)
    losses = [value for value, _ in trainer.storage.history("total_loss").values()]
    assert losses[-1] < 0.7 * losses[0]
    live, averaged = (m.network.class_embed.weight for m in (trainer.model, trainer.ema.model))
    assert 0 < (live - averaged).abs().max() < 0.005


@pytest.mark.parametrize("optimizer", ["ADAMW", "SGD"])
def test_a_non_finite_step_changes_nothing_and_names_its_images(caplog, optimizer):
    good = [sample(64, 64, 2), sample(64, 64, 1)]
    settings = {"MODEL.RESNETS.NORM": "BN", "SOLVER.OPTIMIZER": optimizer}
    clean, hit = trainer_on([good, good], settings), trainer_on([poisoned(), good, good], settings)
    finish(clean)
    finish(hit)
    for name, tensor in clean.model.state_dict().items():
        assert not tensor.is_floating_point() or torch.equal(tensor, hit.model.state_dict()[name])
    assert "Step 1 was not finite" in caplog.text and "broken.jpg" in caplog.text


def test_several_non_finite_steps_stop_the_run():
    with pytest.raises(UserError, match=r"Lower SOLVER\.BASE_LR"):
        finish(trainer_on([poisoned()] * 9))
