"""What is known of a module's earlier calls, and whether tracing one more is worth it."""

from collections.abc import Iterator
from dataclasses import dataclass

from shardviz._torch.prepare.capture.calls import CompiledCall
from shardviz._torch.prepare.capture.guards import Guards
from shardviz._torch.prepare.capture.purity import Impure

MOST_ENTRIES = 128
_USES_TO_PAY_OFF = 32
_FIRST_WAIT = 64


@dataclass(eq=False)
class CacheEntry:
    sizes: object
    """The types of the tensor arguments, and the modes. A new one is always traced."""
    key: object
    """All else that is known without the guards."""
    guards: Guards
    outcome: CompiledCall | Impure
    uses: int = 0


class CallCache:
    """A value that changes on every step would compile on every step, so such traces need credit.

    A program gives its credit back once it has been used often. Without credit, a trace is tried
    after a wait that doubles each time.
    """

    def __init__(self, credit: int) -> None:
        self._entries: list[CacheEntry] = []
        """The latest first."""
        self._credit = self._most_credit = credit
        self._waited, self._wait = 0, _FIRST_WAIT

    def __len__(self) -> int:
        return len(self._entries)

    def like(self, sizes: object) -> Iterator[CacheEntry]:
        return (entry for entry in self._entries if entry.sizes == sizes)

    def find(self, sizes: object, key: object, version: int | None = None) -> CacheEntry | None:
        for entry in self.like(sizes):
            if entry.key == key and entry.guards.hold(version):
                self._entries.remove(entry)
                self._entries.insert(0, entry)
                entry.uses += 1
                if entry.uses == _USES_TO_PAY_OFF:
                    self._credit, self._wait = min(self._credit + 1, self._most_credit), _FIRST_WAIT
                return entry
        return None

    def may_trace(self, sizes: object) -> bool:
        if not any(self.like(sizes)):
            return True
        if self._credit:
            self._credit -= 1
            return True
        self._waited += 1
        if self._waited < self._wait:
            return False
        self._waited, self._wait = 0, 2 * self._wait
        return True

    def add(self, entry: CacheEntry) -> None:
        self._entries.insert(0, entry)
        del self._entries[MOST_ENTRIES:]

    def clear(self) -> None:
        self._entries.clear()
