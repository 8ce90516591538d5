"""`trunkline doctor --model`: the cheapest deployment that serves some traffic within latency targets."""
