"""What encoders such as BERT need beyond `Kernels`: the operations, their reference and their cases."""
