"""Raise the precision of nodes until a plan meets its error budget."""
