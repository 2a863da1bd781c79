"""The tensors of a prepared model, which mix with CPU tensors and join torch's autograd."""
