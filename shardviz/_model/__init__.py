"""What a model is: the roles of its tensors, its config, and the headers of its checkpoint."""
