"""A progress bar over the stages of one or more compilations."""

from typing import Self

from tqdm.auto import tqdm

_STARTS = {
    "Tracing": 0,
    "Lowering": 15,
    "Partitioning": 20,
    "Optimising": 25,
    "Generating code": 45,
}


class Progress:
    def __init__(self, shown: bool, rounds: int = 1) -> None:
        self._bar = tqdm(
            desc="Tracing",
            total=100 * rounds,
            bar_format="{l_bar}{bar}| {elapsed}",
            disable=not shown,
            miniters=0,
        )
        self._start, self._subject = 0, ""

    def begin(self, number: int, subject: str) -> None:
        self._start, self._subject = 100 * number, subject
        if not self._bar.disable:
            self._bar.n = min(self._bar.n, self._start)
        self.stage("Tracing")

    def stage(self, name: str, share: float = 0) -> None:
        """`share` is how much of tracing is done."""
        if not self._bar.disable:
            self._bar.set_description(name + self._subject, refresh=False)
            done = self._start + _STARTS[name] + int(share * _STARTS["Lowering"])
            self._bar.update(max(0, done - self._bar.n))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error is None and not self._bar.disable:
            self._bar.set_description("Compiling", refresh=False)
            self._bar.update(self._bar.total - self._bar.n)
        self._bar.close()
