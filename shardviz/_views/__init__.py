"""Turns records into pages, and pages into HTML, text or figures."""
