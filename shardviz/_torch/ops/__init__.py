"""How each torch op is computed on JAX, where torchax's way is wrong, slow or missing."""
