"""Compiled torch modules, and their state as flat dicts."""
