"""Decides which spec each tensor gets."""
