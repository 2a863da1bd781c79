"""Runs torch on JAX, through torchax."""
