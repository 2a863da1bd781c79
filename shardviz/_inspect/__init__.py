"""Reads live objects into records, and finds what is wrong with them and how to fix it."""
