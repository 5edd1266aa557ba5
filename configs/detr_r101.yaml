_BASE_: detr_r50.yaml
MODEL:
  WEIGHTS: hf://timm/resnet101.tv_in1k
  RESNETS:
    DEPTH: 101
