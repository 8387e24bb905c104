"""Measurements inside a graph."""
