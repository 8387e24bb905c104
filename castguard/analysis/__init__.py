"""What is known about a graph's values: observed ranges, proved bounds, Cast risks."""
