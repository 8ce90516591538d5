"""The library API: `LLM`, with the arguments and results of vLLM's class of that name."""
