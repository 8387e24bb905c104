"""Clips and overflow stubs in front of narrowing Casts."""
