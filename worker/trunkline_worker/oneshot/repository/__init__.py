"""The models of Triton repositories, which can be loaded, replaced and unloaded while a worker serves."""
