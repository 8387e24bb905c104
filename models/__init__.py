"""Recipes that fetch or export the benchmark models and their sample data."""
