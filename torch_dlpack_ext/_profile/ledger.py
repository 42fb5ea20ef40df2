"""One process's counts, in a form that another process can read at any time.

A worker is often ended by a signal. So its numbers lie in a mapped file, where each call updates
them, and a second file has a line of JSON for each row of numbers.
"""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

# The columns of a row, and of the process's own row. Times are in nanoseconds.
CALLS, DISPATCH, KERNEL, SAVING = range(4)
FIRST_CALL, LAST_CALL, LEFT_OUT = range(3)
_COLUMNS = 4


class Outcome(NamedTuple):
    """What a row counts."""

    operator: str
    route: Literal["ours", "accelerated", "could be accelerated", "registered"]
    reason: str | None = None
    kind: Literal["operator", "tvm-ffi", "triton"] = "operator"
    is_estimate: bool = False
    """Whether its times come from an empty operator's."""


Counts = tuple[Sequence[float], list[tuple[Outcome, Sequence[float]]]]


def _rows_in(memory: Any) -> Iterator[Any]:
    numbers = memoryview(memory).cast("d")
    return (numbers[at : at + _COLUMNS] for at in range(0, len(numbers), _COLUMNS))


def _rows_of_file(path: str | None) -> Iterator[Any]:
    """The file doubles whenever it is full. It is not kept open: a daemon closes all files."""
    start, size = 0, mmap.ALLOCATIONGRANULARITY
    while True:
        memory: Any = bytearray(size)
        if path is not None:
            # The command may have ended, and taken the folder away.
            with contextlib.suppress(OSError), open(path, "r+b") as file:
                file.truncate(start + size)
                memory = mmap.mmap(file.fileno(), size, offset=start)
        yield from _rows_in(memory)
        start = size = start + size


class Ledger:
    def __init__(self, folder: str | None = None) -> None:
        """Without a folder, the counts stay in this process."""
        self._path = None
        if folder is not None:
            with contextlib.suppress(OSError):
                descriptor, self._path = tempfile.mkstemp(".counts", dir=folder)
                os.close(descriptor)
        self._free_rows, self._lock = _rows_of_file(self._path), threading.Lock()
        self.process = next(self._free_rows)
        self._rows: dict[Outcome, Any] = {}

    def row(self, outcome: Outcome) -> Any:
        if outcome not in self._rows:
            with self._lock:
                if outcome not in self._rows:
                    self._rows[outcome] = next(self._free_rows)
                    if self._path is not None:
                        with contextlib.suppress(OSError), open(f"{self._path}.json", "a") as file:
                            print(json.dumps(outcome), file=file)
        return self._rows[outcome]

    def counts(self) -> Counts:
        return self.process, [*self._rows.items()]


def read_ledgers(folder: str) -> Iterator[Counts]:
    for path in sorted(Path(folder).glob("*.counts")):
        names = Path(f"{path}.json")
        lines = names.read_text().split("\n")[:-1] if names.exists() else []
        rows = map(tuple, _rows_in(path.read_bytes()))
        outcomes = (Outcome(*json.loads(line)) for line in lines)
        yield next(rows, (0,) * _COLUMNS), [*zip(outcomes, rows, strict=False)]
