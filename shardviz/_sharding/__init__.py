"""Makes meshes, and moves, loads or initialises arrays in their shards."""
