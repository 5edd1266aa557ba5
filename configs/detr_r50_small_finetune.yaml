# For small devices: the same start, with fewer blocks and layers. Export it with --int8.
_BASE_: detr_r50_finetune.yaml
MODEL:
  DETR:
    AUTO_DC5: False
    PRUNE_WEIGHTS: True
    RESNET_BLOCKS: (3, 4, 6, 2)
    DEC_LAYERS: 2  # the encoder stays whole, as boxes suffer most without its layers
