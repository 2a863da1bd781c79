"""Analyses from records to records. No jax, no torch."""
