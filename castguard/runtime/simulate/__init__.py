"""Low precision, computed truthfully on a CPU."""
