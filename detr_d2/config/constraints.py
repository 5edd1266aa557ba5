"""Refuse values that would fail late or, worse, quietly."""

from math import inf

from detectron2.config import CfgNode

from detr_d2.config.automatic import get_value_or_base
from detr_d2.device import PRECISIONS
from detr_d2.errors import UserError, bullet_list

_CHOICES = {
    "SOLVER.OPTIMIZER": ("SGD", "ADAMW", "LARS"),
    "SOLVER.LR_SCHEDULER_NAME": ("WarmupMultiStepLR", "WarmupCosineLR"),
    "SOLVER.CLIP_GRADIENTS.CLIP_TYPE": ("full_model", "norm", "value"),
    "SOLVER.WARMUP_METHOD": ("linear", "constant"),
    "MODEL.RESNETS.NORM": (
        "FrozenBN",
        "BN",
        "SyncBN",
        "GN",
        "nnSyncBN",
        "naiveSyncBN",
        "naiveSyncBN_N",
        "LN",
        "",
    ),
    "SOLVER.AMP.PRECISION": ("auto", *PRECISIONS),
    "SOLVER.REFERENCE_WORLD_SIZE": (0,),  # scaling the rate with the GPUs ruins DETR
    "TEST.PRECISION": ("auto", *PRECISIONS),
    "TEST.AUG.ENABLED": (False,),
    "TEST.PRECISE_BN.ENABLED": (False,),
    "MODEL.KEYPOINT_ON": (False,),
    "MODEL.LOAD_PROPOSALS": (False,),
    "MODEL.RESNETS.DEPTH": (18, 34, 50, 101, 152),
    "MODEL.RESNETS.RES5_DILATION": (0, 1, 2),
    "MODEL.DETR.POSITION_EMBEDDING": ("sine", "learned"),
    "MODEL.DETR.CLASS_LOSS": ("softmax", "iou_aware"),
    "INPUT.FORMAT": ("RGB", "BGR"),
    "INPUT.RANDOM_FLIP": ("horizontal", "vertical", "none"),
    "INPUT.MIN_SIZE_TRAIN_SAMPLING": ("choice", "range"),
    "INPUT.CROP.TYPE": ("relative", "relative_range", "absolute", "absolute_range"),
    "INPUT.CANNY.MODE": ("darken", "contrast"),
    "DATALOADER.SAMPLER_TRAIN": ("TrainingSampler", "RepeatFactorTrainingSampler"),
}
_RANGES = {
    (0, 1): """SOLVER.EMA_DECAY SOLVER.WARMUP_FRACTION SOLVER.SUBSET_WARMUP.LENGTH
        SOLVER.SUBSET_WARMUP.FRACTION SOLVER.LOSS_WATCH.LR_FACTOR MODEL.DETR.DROPOUT
        MODEL.FEATURE_ERASING.PROB MODEL.FEATURE_ERASING.SIZE INPUT.CROP.PROB INPUT.ROTATION.PROB
        INPUT.NOISE.PROB INPUT.NOISE.SALT_PEPPER INPUT.CANNY.LENGTH INPUT.CANNY.ALPHA
        SELF_TRAINING.START SELF_TRAINING.THRESHOLD SIMCLR.MIN_SCALE TEST.CENTER_NMS.IOU
        INPUT.MOSAIC.PROB INPUT.MOSAIC.LENGTH SELF_TRAINING.SHARE SELF_TRAINING.END
        MODEL.MASK_THRESHOLD MODEL.DETR.PANOPTIC_THRESHOLD MODEL.DETR.SCORE_THRESHOLD
        INPUT.TILES.WHOLE_IMAGES""",
    (0, 0.5): "INPUT.TILES.OVERLAP",
    (0, inf): """SOLVER.BASE_LR SOLVER.MAX_ITER SOLVER.EPOCHS SOLVER.STEPS SOLVER.CHECKPOINT_MINUTES
        SOLVER.CHECKPOINT_PERIOD TEST.EVAL_PERIOD INPUT.MIN_SIZE_TRAIN INPUT.MIN_SIZE_TEST
        INPUT.CANNY.THRESHOLDS INPUT.CANNY.BATCHES SIMCLR.CACHE_GB SIMCLR.NTXENT_WEIGHT
        SIMCLR.DISTILL_WEIGHT MODEL.TEACHER.INPUT_SIZE TEST.LOSS_IMAGES TEST.IMS_PER_BATCH
        TEST.EVALUATIONS SOLVER.PATIENCE SOLVER.ITER_RANGE SOLVER.GAMMA SOLVER.WEIGHT_DECAY
        SOLVER.BACKBONE_MULTIPLIER SOLVER.CLASS_HEAD_MULTIPLIER SOLVER.MASK_HEAD_MULTIPLIER
        SOLVER.BOX_REFINER_MULTIPLIER MODEL.DETR.CROWD_SIZE SOLVER.MAX_IMS_PER_BATCH""",
    (1, inf): """SOLVER.IMS_PER_BATCH SOLVER.ACCUMULATE SOLVER.KEEP_CHECKPOINTS SOLVER.MAX_BAD_STEPS
        SOLVER.LOSS_WATCH.WINDOW MODEL.DETR.NHEADS MODEL.DETR.DEC_LAYERS MODEL.DETR.HIDDEN_DIM
        MODEL.DETR.NUM_OBJECT_QUERIES INPUT.MAX_SIZE_TRAIN INPUT.MAX_SIZE_TEST
        SELF_TRAINING.ROUND_IMAGES MODEL.DETR.RESNET_BLOCKS SIMCLR.GPU_BATCH""",
    (-1, inf): "SOLVER.WARMUP_ITERS DATALOADER.NUM_WORKERS",
    (32, inf): "SIMCLR.INPUT_SIZE",
}


def check_config(cfg: CfgNode) -> None:
    problems = [
        f"{key} is {get_value_or_base(cfg, key)!r}; use {' or '.join(map(str, choices))}"
        for key, choices in _CHOICES.items()
        if get_value_or_base(cfg, key) not in choices
    ]
    for (low, high), keys in _RANGES.items():
        for key in keys.split():
            value = get_value_or_base(cfg, key)
            items = value if isinstance(value, tuple | list) else [value]
            if not all(isinstance(item, int | float) and low <= item <= high for item in items):
                wanted = f"at least {low}" if high == inf else f"from {low} to {high}"
                problems.append(f"{key} is {value!r}; it must be {wanted}")
    detr, tile = cfg.MODEL.DETR, cfg.INPUT.TILES.SIDE
    masks = cfg.MODEL.MASK_ON and cfg.MODEL.META_ARCHITECTURE == "Detr"
    rules = {
        "MODEL.DETR.HIDDEN_DIM must be a multiple of 4 and of NHEADS": (
            detr.HIDDEN_DIM % 4 or detr.HIDDEN_DIM % max(detr.NHEADS, 1)
        ),
        "the mask head needs a MODEL.DETR.HIDDEN_DIM that is a multiple of 32": (
            masks and detr.HIDDEN_DIM % 32
        ),
        "MODEL.DETR.FROZEN_WEIGHTS leaves nothing to train without MODEL.MASK_ON True": (
            detr.FROZEN_WEIGHTS and not masks
        ),
        "MODEL.DETR.FROZEN_WEIGHTS cannot be pruned; use detr_r50_masks_finetune": (
            detr.FROZEN_WEIGHTS and detr.PRUNE_WEIGHTS
        ),
        "MODEL.PANOPTIC_ON needs MODEL.META_ARCHITECTURE Detr": cfg.MODEL.PANOPTIC_ON and not masks,
        "MODEL.MAX_POOL_KERNEL must be 0 or at least 2": (
            cfg.MODEL.MAX_POOL_KERNEL < 0 or cfg.MODEL.MAX_POOL_KERNEL == 1
        ),
        "SELF_TRAINING.START must not be above SELF_TRAINING.END": (
            get_value_or_base(cfg, "SELF_TRAINING.START") > cfg.SELF_TRAINING.END
        ),
        "INPUT.TILES.SIDE takes at least 32 pixels, a share of the short side up to 1, or 0": not (
            tile == -1 or 0 <= tile <= 1 or 32 <= tile < inf
        ),
        "MODEL.DETR.RESNET_BLOCKS takes four numbers": len(detr.RESNET_BLOCKS) not in (0, 4),
        "SOLVER.ITER_RANGE takes (fewest, most)": len(cfg.SOLVER.ITER_RANGE) != 2,
        "INPUT.PIXEL_RANGE takes (black, white)": len(cfg.INPUT.PIXEL_RANGE) not in (0, 2),
        "INPUT.CANNY.THRESHOLDS takes (low, high)": len(cfg.INPUT.CANNY.THRESHOLDS) not in (0, 2),
        "MODEL.FEATURE_ERASING.SIZE takes (height, width)": len(cfg.MODEL.FEATURE_ERASING.SIZE)
        != 2,
    }
    problems += [rule for rule, broken in rules.items() if broken]
    if problems:
        raise UserError(f"The config cannot be used:{bullet_list(problems, 30)}")
