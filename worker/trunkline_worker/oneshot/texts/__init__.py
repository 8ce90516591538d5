"""Text models: their saved settings, what they read for a request, and what they answer."""
