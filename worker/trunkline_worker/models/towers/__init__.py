"""Vision towers: the networks that turn the patches of an image into embeddings."""
