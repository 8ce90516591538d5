"""The kernels around a forward pass: they edit logits, keep each row's tokens, and copy recurrent states."""
