"""Post-training quantization: where the pairs go, their scales, and which layers get them."""
