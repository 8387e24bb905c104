"""Rewrites that avoid known faults of TensorRT and ONNX Runtime. No result changes."""
