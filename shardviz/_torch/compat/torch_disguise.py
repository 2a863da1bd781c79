"""Where torch and safetensors look past a tensor that says it is on the CPU, and isn't."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import swa_utils

from shardviz._compat import patches
from shardviz._compat.patches import LastingPatch


class Address(int):
    """That of a tensor's copy on the host, and also equal to the number that names its storage.

    safetensors compares the two, to tell whether a tensor is the whole of its storage.
    """

    storage: int
    __hash__ = int.__hash__

    def __eq__(self, other: object) -> bool:
        return other in (int(self), self.storage)


@functools.cache
def install(kind: type[torch.Tensor], set_data: Callable[[Any, Any], None]) -> None:
    """Patches `Parameter.data` and AveragedModel. Both leave other kinds of tensor to torch."""
    data = vars(torch._C.TensorBase)["data"]

    def assign(parameter: torch.Tensor, source: Any) -> None:
        """No hook of the source is asked, and torch refuses a subclass."""
        is_foreign = isinstance(source, kind) and type(parameter) is torch.nn.Parameter
        (set_data if is_foreign else data.__set__)(parameter, source)

    accessor = property(data.__get__, assign)
    patches.apply(LastingPatch.PARAMETER_DATA, torch.nn.Parameter, "data", accessor)
    group: Any = swa_utils._group_tensors_by_device_and_dtype

    def grouped(lists: Any, *args: Any, **kwargs: Any) -> Any:
        """Its C++ takes them to be on meta, to which AveragedModel then sends its count."""
        return {
            (found[0][0][0].device if isinstance(found[0][0][0], kind) else device, dtype): found
            for (device, dtype), found in group(lists, *args, **kwargs).items()
        }

    name = "_group_tensors_by_device_and_dtype"
    patches.apply(LastingPatch.AVERAGED_MODEL, swa_utils, name, grouped)
