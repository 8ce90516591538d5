"""The CUDA kernels that only encoders use. A language model never imports or compiles them."""
