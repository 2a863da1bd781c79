"""The renderers. They know nothing but a page."""
