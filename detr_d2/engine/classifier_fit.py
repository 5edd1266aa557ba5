"""The hook that fits DETR's region classifier before each evaluation."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from detr_d2.data.build import Batch
from detr_d2.data.datasets.loading import Records
from detr_d2.data.gathering import gather_over_images
from detr_d2.data.samplers import class_covering_images
from detr_d2.device import autocast, training_dtype
from detr_d2.engine.eval_hook import FitBeforeEvaluation
from detr_d2.labelling.self_training import SelfTraining
from detr_d2.modeling.batch import pad_images, pad_targets, sample_shape
from detr_d2.modeling.heads.region_classifier import embedding_scale

# The most images of one kind, labelled or model-labelled. Only the last fit is worth the many.
_IMAGES, _LAST_IMAGES, _OBJECTS = 512, 4096, 65536
_FEW_IMAGES = 512  # up to this many, their mirror images count too


class ClassifierFit(FitBeforeEvaluation):
    """The embeddings are frozen, so it fits again only when there are other examples."""

    def __init__(self, labelled: Records, self_training: SelfTraining | None) -> None:
        self.labelled, self.self_training = labelled, self_training
        self.fitted_on: list[int] = []  # labelled images, model-labelled ones, and their round

    def state_dict(self) -> dict[str, list[int]]:
        return {"fitted_on": self.fitted_on}

    def load_state_dict(self, state: dict[str, list[int]]) -> None:
        self.fitted_on = state["fitted_on"]

    @torch.no_grad()
    def fit(self) -> None:
        most = _LAST_IMAGES if self.trainer.finished else _IMAGES
        pseudo_labels, number = [], 0
        if self.self_training:
            pseudo_labels, number = self.self_training.pseudo_labels, self.self_training.round
        wanted = [min(most, len(self.labelled)), min(most, len(pseudo_labels)), number]
        if wanted != self.fitted_on and (examples := self._examples(self.labelled, most)):
            scale = embedding_scale(*examples)
            if pseudo_labels and (more := self._examples(Records(pseudo_labels), most)):
                more[2] += len(self.labelled)
                examples = list(map(torch.cat, zip(examples, more, strict=True)))
            self.trainer.final_model.network.region_classifier.fit(*examples, scale)
        self.fitted_on = wanted

    def _examples(self, records: Records, most: int) -> list[Tensor]:
        """Embeddings [N, 2D], labels [N] and images [N], the same on every rank."""
        cfg = self.trainer.cfg
        images = class_covering_images(records, cfg.SEED, most, _OBJECTS)
        mirrors = cfg.INPUT.RANDOM_FLIP == "horizontal" and len(records) <= _FEW_IMAGES
        embed = partial(self._embed, mirrors)
        per_view = gather_over_images(cfg, records, images, "Fitting the region classifier", embed)
        return list(map(torch.cat, zip(*per_view, strict=True)))

    def _embed(self, mirrors: bool, samples: Batch) -> Iterator[tuple[int, list[Tensor]]]:
        cfg, model = self.trainer.cfg, self.trainer.final_model
        pixels, _ = pad_images(samples, sample_shape(samples[0])[:2], model.device)
        targets = pad_targets(samples, len(model.is_thing), model.device)
        views = [(pixels, targets.boxes)]
        if mirrors:
            centre_x, rest = targets.boxes[..., :1], targets.boxes[..., 1:]
            views.append((pixels.flip(3), torch.cat([1 - centre_x, rest], dim=2)))
        for view, boxes in views:
            with autocast(model.device, training_dtype(cfg)):
                embeddings = model.network.embed_regions(view, boxes).cpu()
            for place, count in enumerate(targets.counts):
                if count:
                    image, labels = samples[place]["index"], targets.labels[place, :count].cpu()
                    own = embeddings[place, :count].half()
                    yield image, [own, labels, torch.full_like(labels, image)]
