"""Devices and meshes, and moving or loading arrays onto them."""
