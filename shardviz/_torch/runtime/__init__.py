"""The environment in which torch code runs on JAX, and the transforms of `interop`."""
