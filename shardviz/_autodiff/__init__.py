"""Derivatives that stay split, and where the results of JAX's own transforms lie."""
