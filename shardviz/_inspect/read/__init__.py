"""Turns models, trees, DTensors and live arrays into records. It never reads their data."""
