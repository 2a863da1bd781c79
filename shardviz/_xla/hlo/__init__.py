"""Reads collectives, buffers and FLOPs from XLA's text."""
