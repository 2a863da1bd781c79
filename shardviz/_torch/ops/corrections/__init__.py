"""Stand-ins for the ops that torchax gets wrong, or lacks. Importing a file registers its own."""

from shardviz._torch.ops.corrections import gradients, linalg, pooling, random_ops, sorting, values

__all__ = ["gradients", "linalg", "pooling", "random_ops", "sorting", "values"]
