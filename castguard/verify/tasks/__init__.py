"""Task-specific comparisons of outputs: labels, detections, masks, embeddings and audio."""
