# The default: the published detector's backbone also learns from a frozen teacher.
_BASE_: simclr_r50_adapt.yaml
MODEL:
  BACKBONE:
    FREEZE_AT: 3
  TEACHER:
    WEIGHTS: hf://facebook/dinov2-small
    INPUT_SIZE: 224
SIMCLR:
  INPUT_SIZE: 160
  GPU_BATCH: 64
  CPU_BATCH: 16
  CPU_MAX_ITER: 750
  MIN_SCALE: 0.3  # the teacher has few tokens in a smaller crop
  BLUR_PROB: 0.0
  NTXENT_WEIGHT: 0.2
SOLVER:
  BASE_LR: 0.0003
  BACKBONE_MULTIPLIER: 0.6
  WARMUP_FRACTION: 0.08
  WEIGHT_DECAY: 0.0
  CLIP_GRADIENTS:
    ENABLED: True
    CLIP_TYPE: full_model
    CLIP_VALUE: 1.0
