# Every technique that applies to DETR. docs/techniques.md says which of them help, and when.
_BASE_: detr_r50_finetune.yaml
MODEL:
  MAX_POOL_KERNEL: 2
  FEATURE_ERASING:
    PROB: 0.5
INPUT:
  NOISE:
    PROB: 0.5
  ROTATION:
    PROB: 0.3
  CANNY:
    LENGTH: 0.15
    BATCHES: 15
SOLVER:
  SUBSET_WARMUP:
    LENGTH: 0.2
    FRACTION: 0.25
  LOSS_WATCH:
    ENABLED: True
TEST:
  CENTER_NMS:
    ENABLED: True
