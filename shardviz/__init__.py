"""See how a model is split across devices.

import shardviz as sv
sv.ensure_devices(8)
sv.show(sv.Mesh.fsdp_mesh().shard_model(model))
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shardviz._compat import torchax_import

if TYPE_CHECKING:
    from shardviz._api.layout import Layout as Layout
    from shardviz._api.layout import layout as layout
    from shardviz._api.layout import load as load
    from shardviz._api.show import show as show
    from shardviz._place.devices import ensure_devices as ensure_devices
    from shardviz._place.inplace import keep_sharding as keep_sharding
    from shardviz._place.mesh import Mesh as Mesh
    from shardviz._place.parallel import ParallelSharder as ParallelSharder
    from shardviz._place.sharders import RuleSharder as RuleSharder
    from shardviz._place.sharders import SingleAxisSharder as SingleAxisSharder
    from shardviz._records.errors import ShardingError as ShardingError
    from shardviz._records.tensor import TensorLayout as TensorLayout

__version__ = "0.1.0"

# Each name loads on first use, so that importing shardviz costs nothing.
_HOMES = {
    "Layout": "_api.layout",
    "Mesh": "_place.mesh",
    "ParallelSharder": "_place.parallel",
    "RuleSharder": "_place.sharders",
    "ShardingError": "_records.errors",
    "SingleAxisSharder": "_place.sharders",
    "TensorLayout": "_records.tensor",
    "ensure_devices": "_place.devices",
    "keep_sharding": "_place.inplace",
    "layout": "_api.layout",
    "load": "_api.layout",
    "show": "_api.show",
}
__all__ = list(_HOMES)

torchax_import.install()


def __getattr__(name: str) -> Any:
    if name == "interop":
        return import_module("shardviz.interop")
    if name not in _HOMES:
        raise AttributeError(f"module 'shardviz' has no attribute {name!r}")
    return getattr(import_module(f"shardviz.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
