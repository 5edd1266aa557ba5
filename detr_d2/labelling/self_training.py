"""Self-training: in rounds, the averaged model labels unlabeled images for the live one."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.engine import HookBase

from detr_d2.data.build import TrainLoader
from detr_d2.data.datasets.loading import Records
from detr_d2.data.datasets.records import Record
from detr_d2.data.datasets.splits import fingerprints_of
from detr_d2.data.fingerprints import FINGERPRINT, union
from detr_d2.data.samplers import round_bounds
from detr_d2.errors import UserError
from detr_d2.labelling.pseudo_labels import label_images

logger = logging.getLogger(__name__)


class SelfTraining(HookBase):
    """Labels before each round, and hands the trainer a loader that has those labels too."""

    def __init__(self, cfg: CfgNode, labelled: Records, unlabeled: Records) -> None:
        self.cfg, self.labelled, self.unlabeled = cfg, labelled, unlabeled
        self.bounds = round_bounds(cfg)
        self.round = 0  # counts from 1
        self.pseudo_labels: list[Record] = []

    def before_train(self) -> None:
        if not isinstance(self.trainer.data_loader, TrainLoader):
            raise UserError("Self-training needs our loader. Override build_mapper instead.")
        self._swap_loader()

    def before_step(self) -> None:
        due = sum(start <= self.trainer.iter for start in self.bounds)
        if due != self.round:
            if 0 < due < len(self.bounds):  # the last round's stay, for the region classifier
                self.pseudo_labels = self._label(due)
                data = self.trainer.resolved.data  # only images with labels are trained on
                data.seen = union(data.seen, fingerprints_of(self.pseudo_labels))
            self.round = due
            self._swap_loader()

    def state_dict(self) -> dict[str, Any]:
        return {"round": self.round, "pseudo_labels": self.pseudo_labels}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Pseudo-labels belong to a file's content. If one has no file, the round starts afresh."""
        photos = {_get_digest(photo): photo for photo in self.unlabeled}
        stored = state["pseudo_labels"]
        if stale_count := sum(_get_digest(record) not in photos for record in stored):
            logger.info(
                "Discarding the stored pseudo-labels: %d of their %d images have changed or are "
                "no longer in --unlabeled.",
                *(stale_count, len(stored)),
            )
            return
        for record in stored:  # the file may have moved
            photo = photos[_get_digest(record)]
            record["file_name"], record["fingerprint"] = photo["file_name"], photo["fingerprint"]
        self.round, self.pseudo_labels = state["round"], stored

    def _swap_loader(self) -> None:
        labels = None
        if self.pseudo_labels and self.round < len(self.bounds):
            labels = self.bounds[self.round - 1], Records(self.pseudo_labels)
        self.trainer.data_loader = replace(self.trainer.data_loader, pseudo_labels=labels)

    def _label(self, number: int) -> list[Record]:
        """Each round takes the next images, and no more than its steps have room for."""
        cfg, trainer = self.cfg, self.trainer
        steps = np.diff(self.bounds)
        room = np.ceil(steps * cfg.SELF_TRAINING.SHARE).astype(int) * cfg.SOLVER.IMS_PER_BATCH
        order = np.random.default_rng(cfg.SEED).permutation(len(self.unlabeled))
        images = np.roll(order, -room[: number - 1].sum())[: room[number - 1]]
        logger.info(
            "Self-training, round %d of %d: labelling %d of %d images.",
            *(number, len(steps), len(images), len(order)),
        )
        records = label_images(cfg, trainer.final_model, self.labelled, self.unlabeled, images)
        objects = sum(len(record["annotations"]) for record in records)
        logger.info("Found %d objects in %d of them.", objects, len(records))
        return records


def _get_digest(record: Record) -> bytes:
    """Of the file's bytes: the first field of a fingerprint. Format 1 stored none."""
    return record.get("fingerprint", b"")[: FINGERPRINT["digest"].itemsize]
