# Panoptic segmentation on your own data, in COCO's panoptic format.
_BASE_: detr_r50_masks_finetune.yaml
MODEL:
  PANOPTIC_ON: True
  DETR:
    PANOPTIC_THRESHOLD: 0.4
INPUT:
  MOSAIC:
    PROB: 0.0  # it would cut one stuff segment into several
