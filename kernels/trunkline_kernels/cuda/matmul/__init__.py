"""The pipelined tensor core product for 16-bit, integer and FP8 weights, and the candidates that it competes with."""
