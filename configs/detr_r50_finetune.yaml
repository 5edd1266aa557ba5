# For your own data. Length, image size, classes and queries follow from the dataset.
_BASE_: base_detr.yaml
MODEL:
  BASE_WEIGHTS: hf://facebook/detr-resnet-50
  TEACHER:
    WEIGHTS: hf://facebook/dinov2-small  # read only with --unlabeled
  RESNETS:
    RES5_DILATION: 0  # as the weights have it, or by AUTO_DC5
  DETR:
    DROPOUT: 0.0
    CLASS_LOSS: iou_aware
    REGION_HEAD: True
    BOX_REFINER: True
    CROP_MASK_HEAD: True
    MASK_BOX_PRIOR: True
    CROWD_SIZE: 100
    FOLLOW_TASK: True
    AUTO_DC5: True
    GROW_QUERIES: True
SOLVER:
  IMS_PER_BATCH: 0  # 4, or on a GPU up to MAX_IMS_PER_BATCH
  MAX_IMS_PER_BATCH: 16
  MAX_ITER: 0
  EPOCHS: 10.0
  ITER_RANGE: (300, 100000)
  BACKBONE_MULTIPLIER: 0.4
  CLASS_HEAD_MULTIPLIER: 50.0
  BOX_REFINER_MULTIPLIER: 50.0
  MASK_HEAD_MULTIPLIER: 20.0
  WARMUP_FRACTION: 0.03
  STEPS: (0.8,)
  GAMMA: 0.3
  EMA_DECAY: 0.999
  CHECKPOINT_PERIOD: 500
INPUT:
  AUTO_SIZE: True
  MIN_SIZE_TRAIN: ()
  MIN_SIZE_TEST: 0
DATALOADER:
  SAMPLER_TRAIN: RepeatFactorTrainingSampler  # with a REPEAT_THRESHOLD from the data
TEST:
  EVALUATIONS: -1  # 4, or fewer on tiles
OUTPUT_DIR: output/detr
