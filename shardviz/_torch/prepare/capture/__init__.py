"""Traces a module's call, and reuses the program only while its guards hold."""
