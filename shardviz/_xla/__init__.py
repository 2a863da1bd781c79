"""Compiles a call without running it, and reads what the compiler made of it."""
