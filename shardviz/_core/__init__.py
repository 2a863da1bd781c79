"""Records, tile arithmetic, hardware and the file format. It imports neither JAX nor torch."""
