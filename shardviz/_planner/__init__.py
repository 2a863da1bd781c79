"""Works out the memory and time of a job on any mesh, with no device, and searches the meshes."""
