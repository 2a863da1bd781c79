"""Readers that turn objects into records, from metadata alone."""
