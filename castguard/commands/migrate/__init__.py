"""Move weakly typed TensorRT build code to strong typing."""
