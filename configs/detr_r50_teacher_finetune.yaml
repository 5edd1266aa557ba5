# For few labels and no unlabeled photos: the teacher stays in the model, and names the boxes.
_BASE_: detr_r50_finetune.yaml
MODEL:
  TEACHER:
    KEEP: True
