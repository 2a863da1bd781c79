"""The lists in which transformers' hooks collect what layers give, such as routers' logits."""

import sys
from typing import Any


def collected() -> list[list[Any]]:
    module = sys.modules.get("transformers.utils.output_capturing")
    collector = module and module._active_collector.get()
    return [each for each in (collector or {}).values() if isinstance(each, list)]
