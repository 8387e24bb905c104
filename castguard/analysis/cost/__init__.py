"""What an engine costs: its kernels, read from the compiler or predicted, and their time."""
