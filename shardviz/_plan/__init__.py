"""What a model would take on a mesh that need not exist, and which meshes there are to choose."""
