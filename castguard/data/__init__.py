"""Calibration data: read lazily and fitted to a model's inputs."""
