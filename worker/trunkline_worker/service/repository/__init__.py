"""Serves the models of Triton repositories, and lets routers follow and change them."""
