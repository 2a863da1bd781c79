"""Makes a model directly in its shards.

A torch constructor runs once, on tensors without data (`recording`), which leaves a formula for
each (`graph`). A formula becomes a function from an element's position to its value (`program`), so
that each device works out its own elements and no others. What is small, or can't be put that way,
is left to CPU torch (`evaluation`). A JAX constructor only has to be compiled (`jax_models`).
"""
