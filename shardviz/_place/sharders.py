"""Sharders that look at one tensor at a time."""

from typing import Any

from jax.sharding import PartitionSpec

from shardviz._place.specs import unshardable


class SingleAxisSharder:
    """Splits the first dimension that divides by `axis_size` over one mesh axis, as FSDP does.

    Args:
        axis_name: The mesh axis.
        axis_size: Its number of devices.
        replicate_unshardable: Replicate a tensor with no such dimension, instead of raising
            ShardingError.
    """

    def __init__(self, axis_name: str, axis_size: int, replicate_unshardable: bool = False) -> None:
        if not hasattr(axis_size, "__index__") or axis_size < 1:
            raise ValueError(f"axis_size is a number of devices, at least 1, not {axis_size!r}.")
        self.axis_name = axis_name
        self.axis_size = axis_size
        self.replicate_unshardable = replicate_unshardable

    def __call__(self, name: str, shapedtype: Any) -> PartitionSpec:
        shape = tuple(shapedtype.shape)
        dim = next((d for d, size in enumerate(shape) if size % self.axis_size == 0), None)
        if dim is None and not self.replicate_unshardable:
            raise unshardable(
                name,
                shape,
                f"no dimension is a multiple of {self.axis_name}={self.axis_size}; pad one to a "
                f"multiple of {self.axis_size}, or use SingleAxisSharder({self.axis_name!r}, "
                f"{self.axis_size}, replicate_unshardable=True)",
            )
        return PartitionSpec(*(self.axis_name if d == dim else None for d in range(len(shape))))

    def __repr__(self) -> str:
        arguments = (self.axis_name, self.axis_size, self.replicate_unshardable)
        return f"SingleAxisSharder{arguments!r}"
