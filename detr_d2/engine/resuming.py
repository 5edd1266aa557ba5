"""What makes a resumed run the same run."""

import logging
from typing import Any

from detectron2.config import CfgNode

from detr_d2.checkpoint import format1
from detr_d2.checkpoint.description import plain_config
from detr_d2.data.datasets.validation import too_many_unreadable
from detr_d2.errors import UserError, bullet_list
from detr_d2.recipe.resolve import Resolved

logger = logging.getLogger(__name__)

# A resumed run may differ in these, and says so. Any other change would make it another run.
_MAY_CHANGE = (
    *"OUTPUT_DIR DATALOADER.NUM_WORKERS DATASETS. SIMCLR.CACHE_GB TEST.".split(),
    *(
        f"MODEL.{key}"
        for key in "DEVICE COMPILE CUDA_GRAPHS WEIGHTS BASE_WEIGHTS TEACHER.WEIGHTS".split()
    ),
    *(
        f"SOLVER.{key}"
        for key in """BASE_LR MAX_ITER EPOCHS STEPS WARMUP_ITERS ACCUMULATE AMP. CHECKPOINT_
        KEEP_CHECKPOINTS PATIENCE MAX_BAD_STEPS LOSS_WATCH.""".split()
    ),
)


def run_identity(resolved: Resolved) -> dict[str, Any]:
    """Images go by their content, so a dataset may move but not change."""
    data, photos = resolved.data, resolved.unlabeled
    images = data.train or (photos.records if photos else None)
    return {
        "config": plain_config(resolved.cfg),
        "data": images.label_digests() if images else {},
        "classes": [category.name for category in data.classes],
        "unreadable": sum(len(lines["unreadable"]) for lines in data.left_out.values()),
        "held_out": data.held_out,
    }


def check_same_run(resolved: Resolved, identity: dict[str, Any], state: dict[str, Any]) -> None:
    cfg: CfgNode = resolved.cfg
    before, is_detector = state["config"], resolved.data.train is not None
    changes = {
        key: f"{key} was {before[key]!r} and is {value!r}"
        for key, value in identity["config"].items()
        if before.get(key, value) != value and (is_detector or not key.startswith("MODEL.DETR."))
    }
    refused = [change for key, change in changes.items() if not key.startswith(_MAY_CHANGE)]
    if bool(before["DATASETS.UNLABELED"]) != bool(cfg.DATASETS.UNLABELED):
        refused.append("--unlabeled has been added or left out")
    if not _is_same_data(resolved, identity, state):
        refused.append("the training images, labels or classes have changed")
    if state["iteration"] >= cfg.SOLVER.MAX_ITER:
        refused.append(f"SOLVER.MAX_ITER is below the {state['iteration'] + 1} steps already made")
    if refused:
        raise UserError(
            f"{cfg.OUTPUT_DIR} holds a run that this would change. Undo this, or start a new run "
            f"in another OUTPUT_DIR with its checkpoint as MODEL.WEIGHTS:{bullet_list(refused)}"
        )
    for change in changes.values():
        logger.info("Changed on resuming: %s.", change)


def _is_same_data(resolved: Resolved, identity: dict[str, Any], state: dict[str, Any]) -> bool:
    before, now, data = state["data"], identity["data"], resolved.data
    if isinstance(before, str):
        if data.train is not None:
            return before == format1.data_digest(data.train, data.classes)
        photos = resolved.unlabeled
        return bool(photos and before == format1.photos_digest(photos.paths + photos.non_photos))
    # A few images may have been damaged or removed, and those that were damaged may be whole again.
    removed, added = len(before.keys() - now), len(now.keys() - before)
    if added > state["unreadable"] or (removed and too_many_unreadable(removed, len(before))):
        return False
    if removed or added:
        logger.info("Changed on resuming: %d training images are gone, %d new.", removed, added)
    same_labels = all(before[image] == now[image] for image in before.keys() & now)
    return same_labels and state["classes"] == identity["classes"]
