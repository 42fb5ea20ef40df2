"""Interleaved timing, and the rows that it produces."""

import contextlib
import dataclasses
import functools
import multiprocessing
import os
import sys
import sysconfig
import timeit
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

ROUNDS = 41
Timer = Callable[[], float]
_stock_timers: list[Timer] = []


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


def describe_python() -> str:
    """One that was built without optimisation slows each peer that is written in Python."""
    options = sysconfig.get_config_var("CONFIG_ARGS") or ""
    if "--enable-optimizations" in options or sys.base_prefix == "/usr":
        verdict = "an optimised build"
    else:
        verdict = "**built without optimisation, which flatters the ratios**"
    return f"Python {sys.version} from {sys.base_prefix}, {verdict}."


@contextlib.contextmanager
def on_one_core() -> Iterator[None]:
    """The same one in each process, since two cores of a shared host differ in speed."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def _make_stock_timer(make: Callable[..., Timer], *arguments: Any) -> int:
    import torch

    torch.set_num_threads(1)
    _stock_timers.append(make(*arguments))
    return len(_stock_timers) - 1


def _run_stock_timer(number: int) -> float:
    with on_one_core():
        return _stock_timers[number]()


@functools.cache
def _stock_process() -> ProcessPoolExecutor:
    process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with mock.patch.dict(os.environ, TORCH_DLPACK_EXT_DISABLE="1"):
        process.submit(int).result()
    return process


def on_stock_torch(make: Callable[..., Timer], *arguments: Any) -> Timer:
    """`make(*arguments)`, made and run in a process where we have changed nothing."""
    number = _stock_process().submit(_make_stock_timer, make, *arguments).result()
    return lambda: _stock_process().submit(_run_stock_timer, number).result()


def compare(name: str, ours: Timer, peer: Timer, floor: float = 1, rounds: int = ROUNDS) -> Row:
    """The round with the median ratio, which survives a slow spell of the machine."""
    rows = []
    # The few rounds of a build need every core.
    with on_one_core() if rounds >= ROUNDS else contextlib.nullcontext():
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
