"""Records become a page, and a page becomes HTML, text or a figure. No jax, no torch."""
