"""The stress test's inputs: the calibration data scaled, shifted, masked and lengthened."""
