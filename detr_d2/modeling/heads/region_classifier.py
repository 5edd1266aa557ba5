"""A logistic regression on region embeddings, fitted on all labelled boxes at once.

A region embedding [2D] describes a box in its first half, and the box's image in the second.
A few hundred steps of SGD on a few images each make much less of them than this fit does.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_CORE = 0.6  # of a box's sides
_HEAD_WEIGHT = 0.4  # of the class head's log-probabilities, beside the regression's
_SHARPNESS = 1.25  # undoes the penalty's lack of confidence
_PENALTY, _LEAST_PENALTY = 0.01, 1e-5  # on squared weights: over the examples' number, and at least
_ITERATIONS = 80
_MOST_COMPARED = 4096  # boxes, as comparing them takes their square


class RegionClassifier(nn.Module):
    """It changes which class a query gets, and never whether it is an object."""

    weight: Tensor
    bias: Tensor
    head_weight: Tensor

    def __init__(self, dim: int, classes: int) -> None:
        super().__init__()
        # Until it is fitted, these leave the scores as they are.
        self.register_buffer("weight", torch.zeros(classes, 2 * dim))
        self.register_buffer("bias", torch.zeros(classes))
        self.register_buffer("head_weight", torch.ones(1))

    def forward(self, logits: Tensor, embeddings: Tensor) -> Tensor:
        """The class head's logits [..., K + 1], revised by embeddings [..., 2D]."""
        classes, no_object = logits[..., :-1], logits[..., -1:]
        any_class = classes.logsumexp(-1, keepdim=True)
        return torch.cat([any_class + self.classify(classes, embeddings), no_object], dim=-1)

    def classify(self, class_logits: Tensor, embeddings: Tensor) -> Tensor:
        """Log-probabilities [..., K], given that there is an object."""
        with torch.autocast(embeddings.device.type, enabled=False):
            evidence = F.linear(embeddings.float(), self.weight, self.bias)
            return (evidence + self.head_weight * class_logits).log_softmax(-1)

    @torch.no_grad()
    def fit(self, embeddings: Tensor, labels: Tensor, images: Tensor, scale: Tensor) -> None:
        """embeddings [N, 2D] with their labels and images [N], and their `embedding_scale`."""
        mean = embeddings.float().mean(0)
        inputs = (embeddings - mean) * scale
        # An image's objects of one class are near-copies, and count as one example together.
        groups = images * len(self.bias) + labels
        _, group, sizes = groups.unique(return_inverse=True, return_counts=True)
        shares = 1 / (sizes[group] * len(sizes))
        penalty = max(_PENALTY / len(sizes), _LEAST_PENALTY)
        weight, bias = (
            torch.zeros_like(one, device=inputs.device, requires_grad=True)
            for one in (self.weight, self.bias)
        )
        optimizer = torch.optim.LBFGS(
            [weight, bias], max_iter=_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
        )

        def closure() -> Tensor:
            optimizer.zero_grad()
            losses = F.cross_entropy(F.linear(inputs, weight, bias), labels, reduction="none")
            loss = losses @ shares + penalty * weight.square().sum()
            loss.backward()
            return loss

        optimizer.step(closure)
        self.weight.copy_(_SHARPNESS * weight * scale)
        self.bias.copy_(_SHARPNESS * (bias - (weight * scale) @ mean))
        self.head_weight.fill_(_HEAD_WEIGHT)


def box_core(boxes: Tensor) -> Tensor:
    """The middle of (cx, cy, w, h) boxes [..., 4], which is what gets embedded.

    Around a small or round object, the cells at a box's border show mostly what it lies on.
    """
    return torch.cat([boxes[..., :2], _CORE * boxes[..., 2:]], dim=-1)


def embedding_scale(embeddings: Tensor, labels: Tensor, images: Tensor) -> Tensor:
    """Factors [2D] that bring centred embeddings [N, 2D] to about unit length.

    They drop the image's half unless it helps a box to find its own class in other images. Where
    classes are mixed in an image, it tells nothing about a box, and would only be memorised.
    """
    every = -(-len(labels) // _MOST_COMPARED)
    labels, images = labels[::every], images[::every]
    centred = embeddings[::every].float() - embeddings.float().mean(0)
    norms = halves_rms(centred) * (centred.shape[1] / 2) ** 0.5
    box_only = (torch.arange(len(norms)) < len(norms) // 2) / norms

    def hits(scale: Tensor) -> Tensor:
        points = F.normalize(centred * scale)
        similarity = (points @ points.T).masked_fill_(images[:, None] == images, -2)
        return (labels[similarity.argmax(1)] == labels).sum()

    return max(box_only, 0.5**0.5 / norms, key=hits)


def halves_rms(centred: Tensor) -> Tensor:
    """For each channel of [N, 2D], the root mean square of its half."""
    halves = centred.unflatten(1, (2, -1))
    return halves.square().mean((0, 2)).sqrt().clamp(min=1e-6).repeat_interleave(halves.shape[2])
