"""Stand-ins for the ops that torchax gets wrong, or lacks. Importing a file registers its own."""

from shardviz._compat.torchax_ops import draws, linalg, numbers, orders, slopes, windows
from shardviz._compat.torchax_ops.table import lookup, stand_in

__all__ = ["draws", "linalg", "lookup", "numbers", "orders", "slopes", "stand_in", "windows"]
