"""From the file of an image to its embeddings."""
