"""Many models, against their history."""
