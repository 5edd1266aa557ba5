# The ResNet layout and pixel format of torchvision, timm and the published DETR.
VERSION: 2
SEED: 0
MODEL:
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  RESNETS:
    STRIDE_IN_1X1: False
INPUT:
  FORMAT: RGB
DATALOADER:
  FILTER_EMPTY_ANNOTATIONS: False
SOLVER:
  WARMUP_ITERS: -1  # by WARMUP_FRACTION
  AMP:
    ENABLED: True
