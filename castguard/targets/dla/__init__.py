"""NVIDIA's Deep Learning Accelerator: its limits, and where each node would run."""
