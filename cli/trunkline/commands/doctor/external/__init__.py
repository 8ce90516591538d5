"""Diagnoses vLLM, SGLang and Triton from their metrics."""
