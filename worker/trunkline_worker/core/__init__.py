"""Scheduling and caching in plain Python over integers: no torch, no gRPC and no clock."""
