"""Runs torch code on JAX. torchax lowers the ops, and this mends it once, for every caller."""
