"""Plain records of where tensors lie. No jax, no torch."""
