"""In-place writes and views, with the meaning that they have in torch."""
