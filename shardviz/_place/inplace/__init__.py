"""In-place torch ops that keep the destination's layout."""

import contextlib
from collections.abc import Iterator

from shardviz._compat import torchax_hooks
from shardviz._place.inplace import aliases, methods, routing

_HOOKS = torchax_hooks.Hooks(
    dispatch=routing.dispatch,
    attributes=methods.ATTRIBUTES,
    swap=methods.swap,
    before_read=aliases.refresh,
    before_rebind=aliases.unlink,
    finish=aliases.unlink_all,
)


@contextlib.contextmanager
def keep_sharding() -> Iterator[None]:
    """Makes in-place torch ops give torch's values and keep the destination's layout and dtype.

    It covers in-place and `out=` ops, assignment to an index or to `.data`, and writes through
    aliases taken inside the block. It enters the torchax environment if that isn't active.

    Example:
        with sv.keep_sharding():
            model.load_state_dict(checkpoint)
    """
    with torchax_hooks.hooked(_HOOKS):
        yield
