"""Find and explain the first node at fault."""
