"""Every private or version-dependent use of jax, torch, torchax and flax."""
