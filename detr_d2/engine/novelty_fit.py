"""The hook that fits DETR's novelty filter before each evaluation."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.structures import Instances
from torch import Tensor
from torchvision.ops import box_iou, nms

from detr_d2.data.build import Batch
from detr_d2.data.datasets.loading import Records
from detr_d2.data.datasets.splits import are_enough
from detr_d2.data.gathering import gather_over_images
from detr_d2.data.samplers import class_covering_images
from detr_d2.device import autocast, choose_dtype
from detr_d2.engine.eval_hook import FitBeforeEvaluation
from detr_d2.evaluation.testing import in_mode
from detr_d2.modeling.batch import pad_images, sample_shape
from detr_d2.modeling.heads.novelty_filter import Regions, describe_regions
from detr_d2.modeling.meta_arch import Detr
from detr_d2.modeling.network import DetrNetwork
from detr_d2.modeling.postprocessing import decode_boxes

_IMAGES = 128
_NEGATIVE = -1  # the label of a box in an image without objects
_OBJECTS_AN_IMAGE = 8  # the others are much like them


class NoveltyFit(FitBeforeEvaluation):
    """The filter fits the weights of one step, so it is off again when training goes on."""

    def __init__(self, labelled: Records) -> None:
        self.labelled = labelled

    def before_step(self) -> None:
        self.trainer.final_model.network.novelty_filter.clear()

    def fit(self) -> None:
        fit_novelty_filter(self.trainer.cfg, self.trainer.final_model, self.labelled)


@torch.no_grad()
def fit_novelty_filter(cfg: CfgNode, model: Detr, labelled: Records) -> None:
    """On the objects that the model finds in training images. Too few leave the filter off."""
    novelty_filter = model.network.novelty_filter
    assert novelty_filter is not None
    novelty_filter.clear()
    chosen = class_covering_images(labelled, cfg.SEED, _IMAGES, len(labelled.labels))
    chosen = chosen[labelled.counts[chosen] > 0]
    if cfg.DATASETS.NEGATIVES:
        empty = np.random.default_rng(cfg.SEED).permutation(np.flatnonzero(labelled.counts == 0))
        chosen = np.append(chosen, empty[: len(chosen)])
    if not len(chosen):
        return
    find = partial(_found_objects, cfg, model)
    with in_mode(model, training=False), _without_classifier(model.network):
        per_image = gather_over_images(cfg, labelled, chosen, "Fitting the novelty filter", find)
    counts = [len(labels) for *_, labels, _ in per_image if labels[0] != _NEGATIVE]
    if are_enough(len(counts), sum(counts)):
        columns = (torch.cat(parts).to(model.device) for parts in zip(*per_image, strict=True))
        features, log_sides, labels, images = columns
        is_object = labels != _NEGATIVE
        objects = Regions(features[is_object], log_sides[is_object])
        novelty_filter.fit(objects, labels[is_object], images[is_object])
        if not is_object.all():
            novelty_filter.fit_negatives(features, ~is_object, images)


@contextmanager
def _without_classifier(network: DetrNetwork) -> Iterator[None]:
    """It runs a second backbone, and has no say in what is an object."""
    classifier, network.region_classifier = network.region_classifier, None
    try:
        yield
    finally:
        network.region_classifier = classifier


def _found_objects(cfg: CfgNode, model: Detr, samples: Batch) -> Iterator[tuple[int, list[Tensor]]]:
    """For each image, the features, log sides, labels and image of some objects, on the host."""
    size = sample_shape(samples[0])[:2]
    with autocast(model.device, choose_dtype(cfg.TEST.PRECISION, model.device)):
        output = model.network(*pad_images(samples, size, model.device))
        regions = describe_regions(output.features, output.states[-1], output.boxes[-1])
    corners = decode_boxes(output.boxes[-1], *size).cpu()
    objectness = 1 - output.logits[-1].softmax(-1)[..., -1].cpu()
    for place, sample in enumerate(samples):
        queries, labels = _finders(sample["instances"], corners[place], objectness[place])
        if len(queries):
            image, described = sample["index"], [one[place].cpu()[queries] for one in regions]
            yield image, [*described, labels, torch.full_like(labels, image)]


def _finders(objects: Instances, corners: Tensor, objectness: Tensor) -> tuple[Tensor, Tensor]:
    """The surest query on some of the objects, and their classes, which take turns."""
    if not len(objects):  # the nearest that it has to false alarms
        queries = nms(corners, objectness, 0.5)[:_OBJECTS_AN_IMAGE]
        return queries, torch.full_like(queries, _NEGATIVE)
    is_on_object = box_iou(objects.gt_boxes.tensor, corners) >= 0.5  # [N, Q]
    is_found = is_on_object.any(1)
    queries, labels = (is_on_object * objectness).argmax(1)[is_found], objects.gt_classes[is_found]
    turns = (labels[:, None] == labels).tril().sum(1)
    chosen = turns.argsort(stable=True)[:_OBJECTS_AN_IMAGE]
    return queries[chosen], labels[chosen]
