"""A chat's images as the router handles them: as files and token counts, and never as pixels."""
