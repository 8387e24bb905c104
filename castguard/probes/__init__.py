"""Measurements inside a graph. They explain a verdict and never decide it."""
