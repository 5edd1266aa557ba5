"""ONNX, and its quantisation."""
