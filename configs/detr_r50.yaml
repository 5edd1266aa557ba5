# The paper's COCO recipe: 300 epochs, with a tenth of the rate after 200.
_BASE_: base_detr.yaml
MODEL:
  WEIGHTS: detectron2://ImageNetPretrained/torchvision/R-50.pkl
DATASETS:
  TRAIN: ("coco_2017_train",)
  TEST: ("coco_2017_val",)
SOLVER:
  IMS_PER_BATCH: 64
  MAX_ITER: 554400
  STEPS: (369600,)
  WARMUP_ITERS: 0
INPUT:
  MIN_SIZE_TRAIN: (480, 512, 544, 576, 608, 640, 672, 704, 736, 768, 800)
  CROP:
    ENABLED: True
    TYPE: absolute_range
    SIZE: (384, 600)
TEST:
  EVAL_PERIOD: 5000
OUTPUT_DIR: output/detr
