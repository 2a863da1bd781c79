"""Saves what the TPU's compiler makes of the tests' small programs, for CI: make tpu-dumps."""

import gzip
import json
import re
from unittest import mock

import jax

from shardviz._xla.compat import hlo_dump
from tpu_programs import CASES, DUMPS


def main() -> None:
    jax.config.update(
        "jax_hlo_source_file_canonicalization_regex", r".*/(?=shardviz/|tests/|tools/)"
    )
    compile_with_dump = hlo_dump.compile_with_dump
    DUMPS.mkdir(exist_ok=True)
    for name, case in CASES.items():

        def saving(*args: object, name: str = name) -> hlo_dump.Dump:
            dump = compile_with_dump(*args)
            saved = dump._asdict() | {"given": "", "propagated": ""}
            saved["outcome"] = dump.outcome if isinstance(dump.outcome, hlo_dump.Refusal) else None
            # Most of the bytes tell the TPU how to run each op, which no reader looks at.
            saved["final"] = re.sub(r", backend_config=.*", "", dump.final)
            saved["live_ranges"] = dump.live_ranges.partition("  Stack trace")[0]
            text = re.sub(r'"/[^" ]*/', '"', json.dumps(saved))
            (DUMPS / f"{name}.json.gz").write_bytes(gzip.compress(text.encode(), mtime=0))
            return dump

        with mock.patch.object(hlo_dump, "compile_with_dump", saving):
            print(name, case.trace().memory)


if __name__ == "__main__":
    main()
