"""Interleaved timing, and the rows that it produces."""

import dataclasses
import statistics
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
    speedup: float
    target: float
    unit: str = "ns"

    @property
    def met(self) -> bool:
        return self.speedup >= self.target


def compare(name: str, ours: Timer, peer: Timer, target: float = 1, rounds: int = ROUNDS) -> Row:
    """Medians. The speed-up is the median of each round's ratio, which survives a slow spell."""
    pairs = []
    for turn in range(rounds):
        if turn % 2:
            theirs, mine = peer(), ours()
        else:
            mine, theirs = ours(), peer()
        pairs.append((mine, theirs))
    return Row(
        name,
        statistics.median(mine for mine, _ in pairs),
        statistics.median(theirs for _, theirs in pairs),
        statistics.median(theirs / mine for mine, theirs in pairs),
        target,
    )


def statement(code: str, calls: int = 10_000, **names: Any) -> Timer:
    """Nanoseconds per run of a Python statement, the interpreter's own share included."""
    timer = timeit.Timer(code, globals=names)
    return lambda: timer.timeit(calls) / calls * 1e9


def table(title: str, rows: list[Row]) -> str:
    lines = [
        f"### {title}",
        "",
        "| Case | Ours | Peer | Speed-up | Target |",
        "|---|--:|--:|--:|--:|",
    ]
    for row in rows:
        verdict = f"{row.target:.3g}x" + ("" if row.met else " **missed**")
        times = " | ".join(f"{time:.1f} {row.unit}" for time in (row.ours, row.peer))
        lines.append(f"| {row.name} | {times} | {row.speedup:.2f}x | {verdict} |")
    return "\n".join(lines) + "\n"
