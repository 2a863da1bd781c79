"""Compiles a function or a model, to see what the compiler makes of it."""
