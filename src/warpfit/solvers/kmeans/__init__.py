"""k-means: its starts and its rounds."""
