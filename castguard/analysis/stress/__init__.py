"""Variants of the calibration data: louder, quieter, silent, shifted, masked and longer."""
