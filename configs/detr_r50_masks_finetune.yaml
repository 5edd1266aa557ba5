# Instance masks on your own data, trained jointly with the boxes.
_BASE_: detr_r50_finetune.yaml
MODEL:
  MASK_ON: True
  DETR:
    DICE_WEIGHT: 5.0
    FOCAL_WEIGHT: 10.0
INPUT:
  MOSAIC:
    PROB: 0.6
SOLVER:
  ITER_RANGE: (600, 100000)
  STEPS: (0.6, 0.85)
