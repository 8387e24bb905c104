"""Precision plans: choose one, lower it into a graph, simulate the result."""
