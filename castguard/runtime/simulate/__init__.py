"""Simulate FP16 and BF16 graphs on a CPU, with the rounding and overflow that a GPU has."""
