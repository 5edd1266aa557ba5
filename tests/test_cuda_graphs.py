"""CUDA graphs compute what eager operators do."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from detr_d2 import Predictor
from tests.tiny import sample, step_trainer, tiny_config

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"),
]

RECIPE = {
    "MODEL.DEVICE": "cuda",
    "MODEL.CUDA_GRAPHS": True,
    "MODEL.DETR.DROPOUT": 0,
    "MODEL.DETR.CLASS_LOSS": "iou_aware",
    "MODEL.DETR.REGION_HEAD": True,
    "MODEL.DETR.BOX_REFINER": True,
}


def make_batches():
    """Three canvases in turn, with and without padding, and new content each time."""
    sizes = [(64, 128), (120, 60), (128, 192)] * 4
    return [[sample(*size, 3), sample(*size, index % 3)] for index, size in enumerate(sizes)]


def compute_step(trainer, batch, use_graphs):
    """The losses, and all gradients as one vector."""
    trainer.graphs.enabled = use_graphs
    trainer.optimizer.zero_grad()
    torch.manual_seed(0)
    scalars, _ = trainer.compute_gradients(batch)
    gradients = [p.grad.flatten() for p in trainer.model.parameters() if p.grad is not None]
    return torch.stack(list(scalars.values())), torch.cat(gradients)


def assert_same_step(trainer, batch, tolerance=2e-3):
    graphed, eager = (compute_step(trainer, batch, use_graphs) for use_graphs in (True, False))
    for actual, expected in zip(graphed, eager, strict=True):
        assert (actual - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"SOLVER.AMP.ENABLED": True},
        {"SOLVER.AMP.ENABLED": True, "SOLVER.AMP.PRECISION": "fp16"},
        {"SOLVER.ACCUMULATE": 2},
        {"MODEL.DETR.DROPOUT": 0.1},
        {"MODEL.MASK_ON": True},
        {"MODEL.MASK_ON": True, "MODEL.DETR.CROP_MASK_HEAD": True},
        {"MODEL.RESNETS.NORM": "BN", "MODEL.BACKBONE.FREEZE_AT": 0},
    ],
    ids=str,
)
def test_replayed_steps_have_the_eager_losses_and_gradients(variant):
    trainer = step_trainer(tiny_config(RECIPE | variant), None)
    for batch in make_batches():
        assert_same_step(trainer, batch, 2e-2 if variant.get("SOLVER.AMP.ENABLED") else 2e-3)
        trainer.solver.step(torch.zeros((), device="cuda"), 1.0)
    assert trainer.graphs.graph_count == 4  # three of the network, and one of the criterion


def test_training_follows_changes_to_a_captured_model():
    trainer = step_trainer(tiny_config(RECIPE), None)
    network, batch, calls = trainer.model.network, make_batches()[0], []
    changes = [
        lambda: network.backbone.res3.requires_grad_(False),
        lambda: network.backbone.stem.conv1.weight.mul_(2),
        lambda: setattr(trainer.model.criterion, "weights", trainer.model.weights._replace(l1=1)),
        lambda: trainer.model.eval().train(),
        lambda: network.input_proj.register_forward_hook(lambda *_: calls.append(1)),
    ]
    for change in changes:
        for _ in range(3):
            assert_same_step(trainer, batch)
        assert trainer.graphs.graph_count == 2
        with torch.no_grad():
            change()
    for _ in range(3):
        assert_same_step(trainer, batch)
    assert len(calls) == 6


def test_training_continues_eagerly_when_graphs_exhaust_the_memory(monkeypatch):
    trainer = step_trainer(tiny_config(RECIPE | {"SOLVER.MAX_ITER": 5}), make_batches()[:1])
    backward, graph_counts = trainer.solver.backward, []

    def backward_unless_captured(loss):
        graph_counts.append(trainer.graphs.graph_count)
        if graph_counts[-1]:
            raise torch.OutOfMemoryError
        backward(loss)

    monkeypatch.setattr(trainer.solver, "backward", backward_unless_captured)
    trainer.train(0, 5)
    assert graph_counts == [0, 2, 0, 0, 0, 0] and trainer.completed_steps == 5


@pytest.mark.parametrize("task", ["boxes", "masks"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_replayed_predictions_are_the_eager_ones_on_any_thread(trained, task, precision):
    weights, options = trained(task) / "model_final.pth", {"threshold": 0, "precision": precision}
    graphed = Predictor(weights, **options, overrides={"MODEL.CUDA_GRAPHS": True})
    eager = Predictor(weights, **options, overrides={"MODEL.CUDA_GRAPHS": False})
    rng = np.random.default_rng(0)
    images = [rng.integers(256, size=(64, width, 3), dtype=np.uint8) for width in [64, 96] * 8]

    def check_image(image):
        actual, expected = (one(image, "RGB")["instances"] for one in (graphed, eager))
        torch.testing.assert_close(actual.scores, expected.scores)
        torch.testing.assert_close(actual.pred_boxes.tensor, expected.pred_boxes.tensor)
        if task == "masks":
            assert torch.equal(actual.pred_masks, expected.pred_masks)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(check_image, images))
    assert (graphed.graphs.graph_count, eager.graphs.graph_count) == (2, 0)
    for predictor in (graphed, eager):
        predictor.model.network.transformer.encoder[0].linear1.weight.mul_(3)
    list(map(check_image, images))
    graphed = copy.deepcopy(graphed)
    list(map(check_image, images))
