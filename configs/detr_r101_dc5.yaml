# A dilated res5: twice the feature resolution, for small objects.
_BASE_: detr_r101.yaml
MODEL:
  RESNETS:
    RES5_DILATION: 2
