"""Graph rewrites: unfusing, guards, lowering a plan, Q/DQ."""
