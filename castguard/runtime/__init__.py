"""Run FP32 graphs on ONNX Runtime's CPU provider."""
