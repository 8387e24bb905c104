"""INT8 and FP8 through explicit Q/DQ."""
