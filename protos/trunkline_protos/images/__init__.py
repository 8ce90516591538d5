"""What routers and workers share about the images of a chat."""
