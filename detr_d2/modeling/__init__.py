"""DETR, and changes that apply to any Detectron2 model.

Shapes: B images, H x W pixels, h x w feature cells, S = h * w, D hidden width, L decoder layers,
Q queries, K classes, T targets an image (padded), N selected queries of all images together.
"""
