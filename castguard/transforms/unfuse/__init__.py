"""Rewrite ONNX Runtime's fused ops as standard ONNX ops."""
