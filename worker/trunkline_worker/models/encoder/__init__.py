"""Bidirectional encoders such as BERT, written in the kernels' operations."""
