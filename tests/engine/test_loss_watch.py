from types import SimpleNamespace

import numpy as np

from detr_d2.engine.loss_watch import LossWatch
from tests.tiny import tiny_config


def new_watch():
    watch = LossWatch(tiny_config().SOLVER.LOSS_WATCH, None)
    watch.trainer = SimpleNamespace(step=SimpleNamespace(lr_scales={}))
    return watch


def feed(watch, losses):
    for loss in losses:
        watch.observe(
            {"iteration": 0, "scalars": {"total_loss": loss}, "files": [], "per_image": [0]}
        )
    watch.before_step()
    return watch.trainer.step.lr_scales["loss watch"]


def test_spikes_change_nothing_but_a_lasting_rise_lowers_the_rate_until_it_is_over():
    watch = new_watch()
    assert feed(watch, ([1.0] * 9 + [30.0]) * 8) == 1 and not watch.has_risen
    assert feed(watch, [2.0] * 15) == 0.3 and watch.has_risen
    resumed = new_watch()
    resumed.load_state_dict(watch.state_dict())
    assert feed(resumed, [2.0] * 200) == 0.3
    assert feed(resumed, [1.0] * 15) == 1


def test_images_that_stand_out_rank_first_although_the_loss_falls():
    watch, rng = new_watch(), np.random.default_rng(0)
    for step in range(150):
        images = rng.choice(50, 4, replace=False)
        losses = rng.lognormal(0, 0.3, 4) * np.where(images < 3, 3, 1) * 20 / (10 + step)
        report = {
            "iteration": step,
            "files": [str(i) for i in images],
            "per_image": losses.tolist(),
        }
        watch.observe(report | {"scalars": {"total_loss": losses.mean()}})
    top = watch.ranking()[:3]
    assert {row["file_name"] for row in top} == {"0", "1", "2"}
    assert all(row["spikes"] for row in top)
