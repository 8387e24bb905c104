"""Places to build and run a typed graph."""
