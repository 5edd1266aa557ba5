# The paper's recipe for boxes of stuff and things, with the mask head trained jointly.
_BASE_: detr_r50.yaml
MODEL:
  PANOPTIC_ON: True
DATASETS:
  TRAIN: ("coco_2017_train_panoptic",)
  TEST: ("coco_2017_val_panoptic",)
