"""Follows a model's forward pass on shapes, to learn what one example costs."""
