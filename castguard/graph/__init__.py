"""Load, walk, edit, validate and save ONNX graphs."""
