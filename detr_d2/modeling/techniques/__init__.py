"""Optional changes that apply to any Detectron2 model."""
