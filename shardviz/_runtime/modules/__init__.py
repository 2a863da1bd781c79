"""Torch modules whose tensors are arguments of a JAX program."""
