"""Follows a model's forward pass on shapes, to learn what it computes and keeps."""
