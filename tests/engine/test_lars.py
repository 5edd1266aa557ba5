import copy

import torch
from lightly.utils.lars import LARS as LightlyLARS
from torch import nn

from detr_d2.engine.lars import LARS


def test_it_takes_lightlys_steps_with_zero_weights_and_zero_gradients_too():
    ours = nn.ParameterList([torch.randn(5, 3), torch.zeros(4), torch.randn(2), torch.randn(6)])
    theirs = copy.deepcopy(ours)

    def groups(weights):
        *decayed, plain = weights
        return [
            {"params": decayed, "lr": 0.5, "weight_decay": 0.1},
            {"params": [plain], "lr": 0.2, "weight_decay": 0.0},
        ]

    optimizers = LARS(groups(ours), 0.9), LightlyLARS(groups(theirs), lr=1, momentum=0.9)
    for step in range(4):
        for place, (a, b) in enumerate(zip(ours, theirs, strict=True)):
            a.grad = torch.randn_like(a) * ((place, step) != (2, 1))
            b.grad = a.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
        torch.testing.assert_close(list(ours), list(theirs))
