"""The pass manager and the run built on it."""
