"""TensorRT and TensorRT-RTX: supported ops, optimization profiles, and engine builds."""
