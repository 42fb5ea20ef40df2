"""Interleaved timing, and the rows that it produces."""

import dataclasses
import timeit
from collections.abc import Callable
from typing import Any

ROUNDS = 41
Timer = Callable[[], float]


@dataclasses.dataclass
class Row:
    name: str
    ours: float
    peer: float
    floor: float
    """The least speed-up that passes: about a tenth below the lowest in docs/benchmarks.md."""
    unit: str = "ns"

    @property
    def speedup(self) -> float:
        return self.peer / self.ours

    @property
    def met(self) -> bool:
        return self.speedup >= self.floor


def compare(name: str, ours: Timer, peer: Timer, floor: float = 1, rounds: int = ROUNDS) -> Row:
    """The round with the median ratio, which survives a slow spell of the machine."""
    rows = []
    for turn in range(rounds):
        if turn % 2:
            theirs, mine = peer(), ours()
        else:
            mine, theirs = ours(), peer()
        rows.append(Row(name, mine, theirs, floor))
    return sorted(rows, key=lambda row: row.speedup)[rounds // 2]


def statement(code: str, calls: int = 10_000, **names: Any) -> Timer:
    """Nanoseconds per run of a Python statement, the interpreter's own share included."""
    timer = timeit.Timer(code, globals=names)
    return lambda: timer.timeit(calls) / calls * 1e9


def table(title: str, rows: list[Row]) -> str:
    lines = [
        f"### {title}",
        "",
        "| Case | Ours | Peer | Speed-up | Floor |",
        "|---|--:|--:|--:|--:|",
    ]
    for row in rows:
        verdict = f"{row.floor:.3g}x" + ("" if row.met else " **missed**")
        times = " | ".join(f"{time:.1f} {row.unit}" for time in (row.ours, row.peer))
        lines.append(f"| {row.name} | {times} | {row.speedup:.2f}x | {verdict} |")
    return "\n".join(lines) + "\n"
