# Continues from the published detector's backbone, whose transformer expects its features:
# frozen statistics, a low rate, and a penalty for drifting.
_BASE_: base.yaml
MODEL:
  META_ARCHITECTURE: SimCLR
  WEIGHTS: hf://facebook/detr-resnet-50
SIMCLR:
  CPU_MAX_ITER: 100
  MIN_SCALE: 0.15
  COLOR_STRENGTH: 0.15  # colour tells classes apart, so the features must keep it
  GRAY_PROB: 0.0
  BLUR_PROB: 0.2
  DRIFT_WEIGHT: 2.0
SOLVER:
  OPTIMIZER: ADAMW
  BASE_LR: 0.001
  BACKBONE_MULTIPLIER: 0.03
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_FRACTION: 0.2
  IMS_PER_BATCH: 0  # SIMCLR.GPU_BATCH or SIMCLR.CPU_BATCH
  MAX_ITER: 0
  EPOCHS: 10.0
  ITER_RANGE: (20, 5000)
  STEPS: ()
  CHECKPOINT_PERIOD: 500
CUDNN_BENCHMARK: True
OUTPUT_DIR: output/simclr
