"""ONNX Runtime's CUDA and WebGPU providers: supported ops, and sessions."""
