"""What validation settles about how a detector's ranking becomes the detections that users get."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from detr_d2.modeling.calibration import Calibration
from detr_d2.modeling.duplicates import DuplicateLimits


class OperatingPoint(NamedTuple):
    """The defaults are for a model that was never validated."""

    score_threshold: float | None = None  # a raw score
    calibration: Calibration = Calibration()
    # None leaves the network's ranking as it is: of published weights, and of format 1.
    duplicate_limits: DuplicateLimits | None = None

    @property
    def raw_threshold(self) -> float:
        return 0.5 if self.score_threshold is None else self.score_threshold

    @property
    def threshold(self) -> float:
        """As a calibrated score."""
        return self.calibration.of(self.raw_threshold)

    def demote_duplicates(self, scores: Tensor, is_kept: Tensor) -> Tensor:
        """Raw scores [...], with those of duplicates scaled to below the threshold.

        So each object is shown once, and AP still credits a runner-up class or a tighter box.
        """
        return torch.where(is_kept, scores, scores * self.raw_threshold)

    def rank(self, boxes: Tensor, scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """One image's raw scores [N] with its duplicates demoted, descending, and their indices."""
        if self.duplicate_limits:
            is_kept = torch.zeros_like(scores, dtype=torch.bool)
            is_kept[self.duplicate_limits.keep(boxes, scores, labels)] = True
            scores = self.demote_duplicates(scores, is_kept)
        return scores.sort(descending=True, stable=True)

    def as_dict(self) -> dict[str, Any]:
        """In plain values, under a checkpoint's keys. Every new checkpoint has duplicate limits."""
        return {
            "score_threshold": self.score_threshold,
            "calibration": self.calibration._asdict(),
            "duplicate_limits": (self.duplicate_limits or DuplicateLimits())._asdict(),
        }

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        limits = values.get("duplicate_limits")
        return cls(
            values["score_threshold"],
            Calibration(**values.get("calibration", {})),
            DuplicateLimits(**limits) if limits else None,
        )
