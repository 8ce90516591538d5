"""What a benchmark compares a server with: the hardware's roofline, and offline loops."""
