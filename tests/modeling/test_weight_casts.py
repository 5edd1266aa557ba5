import torch

from detr_d2.modeling.linear import Linear
from detr_d2.modeling.weight_casts import WeightCasts


def test_outputs_and_gradients_are_autocasts_own_and_never_stale():
    model, x = torch.nn.Sequential(Linear(4, 8), Linear(8, 2)), torch.randn(3, 4)
    casts, optimizer = (
        WeightCasts(list(model)),
        torch.optim.AdamW(model.parameters(), 0.1, fused=True),
    )

    def both():
        with torch.autocast("cpu", torch.bfloat16):
            with casts.applied("cpu"):
                together = model(x)
            return together, model(x)

    for _ in range(2):
        outputs = both()
        gradients = [torch.autograd.grad(y.sum(), model.parameters()) for y in outputs]
        torch.testing.assert_close(*gradients, rtol=0, atol=0)
        model(x).sum().backward()
        optimizer.step()
        with torch.no_grad():
            assert torch.equal(*both())
            model[0].bias.add_(1)
            assert torch.equal(*both())
