"""One worker out of several processes: tensor and pipeline parallelism."""
