"""Build TensorRT engines, and publish them as bundles."""
