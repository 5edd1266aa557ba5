"""Classes spread along chains of objects that look alike (label spreading; Zhou et al., 2004).

A detector of few labels finds objects far better than it names them. An object that it gets wrong
often resembles one that it gets right, and that is what the unlabeled images add. What spreads is
the user's labels, and the opinion of a region classifier that is fitted on them.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from detr_d2.labelling.detections import ImageObjects
from detr_d2.modeling.heads.region_classifier import RegionClassifier, embedding_scale

_DIMENSIONS = 512
_NEIGHBOURS = 10
_REACH = 0.95  # share of an object's evidence that it passes on
_HOPS = 40
_LABEL_WEIGHT = 15.0  # of a user's label, against 1 for a prediction of the model's


def spread_classes(found: Sequence[ImageObjects], known: Sequence[ImageObjects]) -> list[Tensor]:
    """Class probabilities [N, K] for each of `found`, with `known` as the labelled images."""
    everything = [*found, *known]
    counts = [len(one.boxes) for one in everything]
    detected, labels = (torch.cat([one.classes for one in side]) for side in (found, known))
    owners = torch.arange(len(everything)).repeat_interleave(torch.tensor(counts))
    features = torch.cat([one.features for one in everything])
    examples = features[len(detected) :], labels.argmax(1), owners[len(detected) :]
    scale = embedding_scale(*examples)
    classifier = RegionClassifier(features.shape[1] // 2, labels.shape[1])
    classifier.fit(*examples, scale)
    predicted = classifier.classify((detected + 1e-12).log(), features[: len(detected)]).exp()
    graph = _neighbour_graph(_whiten((features * scale)[:, scale > 0]), owners)

    evidence = seeds = torch.cat([predicted, _LABEL_WEIGHT * labels])
    for _ in range(_HOPS):
        evidence = seeds + _REACH * (graph @ evidence)
    spread = F.normalize(evidence[: len(predicted)], p=1)
    # The look-alikes count most, but a few of them cannot outvote a classifier that is sure.
    classes = spread.double() ** 3 * predicted**0.5
    return list(_balance(classes, predicted.sum(0)).split(counts[: len(found)]))


def _balance(classes: Tensor, totals: Tensor) -> Tensor:
    """Spreading favours common classes, so Sinkhorn's scaling gives each its total back."""
    for _ in range(30):
        classes = F.normalize(F.normalize(classes, p=1, dim=0) * totals, p=1)
    return classes.float()


def _whiten(features: Tensor) -> Tensor:
    """Unit vectors in which what all objects share weighs no more than what sets them apart."""
    # Few objects span only as many directions, and whitening all of those makes every pair alike.
    dimensions = max(1, min(_DIMENSIONS, len(features) // 8, features.shape[1]))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return F.normalize(torch.pca_lowrank(features.float(), dimensions)[0])


def _neighbour_graph(points: Tensor, owners: Tensor) -> Tensor:
    """Sparse [N, N], symmetric, and normalised by degree. Links join different images only."""
    count = min(_NEIGHBOURS, len(points))
    nearest = [
        (rows @ points.T).masked_fill_(own[:, None] == owners, 0).topk(count)
        for rows, own in zip(points.split(1024), owners.split(1024), strict=True)
    ]
    weights, columns = (torch.cat(parts).flatten() for parts in zip(*nearest, strict=True))
    links = torch.stack([torch.arange(len(points)).repeat_interleave(count), columns])
    links, weights = torch.cat([links, links.flip(0)], 1), weights.clamp(min=0).repeat(2) ** 3
    degrees = links[0].bincount(weights).clamp(min=1e-12)
    weights = weights * degrees.rsqrt()[links].prod(0)
    return torch.sparse_coo_tensor(links, weights, check_invariants=True).coalesce()
