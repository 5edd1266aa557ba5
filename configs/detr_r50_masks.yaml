# The paper's second step: 25 epochs of the mask head on a frozen detector.
_BASE_: detr_r50.yaml
MODEL:
  WEIGHTS: ""
  MASK_ON: True
  DETR:
    FROZEN_WEIGHTS: hf://facebook/detr-resnet-50
SOLVER:
  IMS_PER_BATCH: 16
  MAX_ITER: 184800
  STEPS: (110880,)
