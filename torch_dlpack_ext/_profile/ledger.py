"""One process's counts, in a form that another process can read at any time.

A worker is often ended by a signal. So its numbers lie in a mapped file, where each call updates
them, and a second file has a line of JSON for each row of numbers.
"""

from __future__ import annotations

import contextlib
import json
import mmap
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

# The columns of a row, and of the process's own row. Times are in nanoseconds.
CALLS, DISPATCH, KERNEL, SAVING = range(4)
FIRST_CALL, LAST_CALL, OWN_COST = range(3)
_COLUMNS, _MOST_ROWS = 4, 1 << 15
_BYTES = 8 * _COLUMNS * _MOST_ROWS


class Outcome(NamedTuple):
    """What a row counts."""

    operator: str
    route: Literal["ours", "accelerated", "could be accelerated", "registered"]
    reason: str | None = None


Counts = tuple[Sequence[float], list[tuple[Outcome, Sequence[float]]]]


def _rows_in(memory: Any) -> Iterator[Any]:
    numbers = memoryview(memory).cast("d")
    return (numbers[at : at + _COLUMNS] for at in range(0, len(numbers), _COLUMNS))


class Ledger:
    def __init__(self, folder: str | None = None) -> None:
        """Without a folder, the counts stay in this process."""
        self._outcomes_file: Path | None = None  # not kept open, since a daemon closes all files
        memory = mmap.mmap(-1, _BYTES, access=mmap.ACCESS_COPY)
        if folder is not None:
            descriptor, path = tempfile.mkstemp(".counts", dir=folder)
            with open(descriptor, "r+b") as file:
                file.truncate(_BYTES)
                memory = mmap.mmap(descriptor, _BYTES)
            self._outcomes_file = Path(f"{path}.json")
            self._outcomes_file.touch()
        self._free_rows, self._lock = _rows_in(memory), threading.Lock()
        self.process = next(self._free_rows)
        self._rows: dict[Outcome, Any] = {}

    def row(self, outcome: Outcome) -> Any:
        if outcome not in self._rows:
            with self._lock:
                if outcome not in self._rows:
                    if self._outcomes_file is not None:
                        # The command may have ended, and taken the folder away.
                        with contextlib.suppress(OSError), self._outcomes_file.open("a") as file:
                            print(json.dumps(outcome), file=file)
                    # Torch itself has a tenth as many operators as there are rows.
                    self._rows[outcome] = next(self._free_rows, [0.0] * _COLUMNS)
        return self._rows[outcome]

    def counts(self) -> Counts:
        return self.process, [*self._rows.items()]


def read_ledgers(folder: str) -> Iterator[Counts]:
    for path in sorted(Path(folder).glob("*.counts.json")):
        lines = path.read_text(encoding="utf-8").split("\n")[:-1]
        rows = _rows_in(path.with_suffix("").read_bytes())
        outcomes = (Outcome(*json.loads(line)) for line in lines)
        yield next(rows), [*zip(outcomes, rows, strict=False)]
