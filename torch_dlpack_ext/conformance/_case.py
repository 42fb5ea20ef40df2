"""What the rules share: a case, its problems, and the conventions of every slot."""

import contextlib
import dataclasses
import gc
import math
from collections.abc import Callable, Iterator
from typing import Any

from ._raw import HOST_TYPES, DLTensor, Managed, Outcome, Table, resident_bytes
from ._report import BREACH, HAZARD

Problem = tuple[str, str, str]
"""Severity, message, remedy."""
Problems = Iterator[Problem]
Samples = Callable[[], list[object]]
"""Makes the same samples anew at each call."""

_READ_LIMIT = 100_000
_LEAK_CALLS = 4000
_LEAK_BYTES_PER_CALL = 40


@dataclasses.dataclass
class Case:
    rule: str
    label: str
    function: Callable[..., Problems]
    arguments: tuple[Any, ...] = ()


class StopCase(Exception):
    """Ends a case, with a last problem or, where another rule reports the cause, with none."""


def run(case: Case) -> list[Problem]:
    problems: list[Problem] = []
    try:
        for problem in case.function(*case.arguments):
            problems.append(problem)
    except StopCase as stop:
        problems += stop.args
    except Exception as error:
        problems.append((BREACH, f"the case could not go on: {error!r}", "see the other findings"))
    return problems


def table_with(cls: type, *slots: str) -> Table:
    with contextlib.suppress(ValueError):
        table = Table.of(cls)
        if all(getattr(table, f"{slot}_slot") for slot in slots):
            return table
    raise StopCase


def succeeded(outcome: Outcome) -> bool:
    """For a slot that reports through Python. Stops the case where it breaks the convention."""
    if outcome.code not in (0, -1):
        problem = f"the slot returned {outcome.code}", "return 0 or -1"
    elif outcome.code == 0 and outcome.error is not None:
        problem = f"the slot returned 0 with {outcome.error!r} set", "return -1 with an exception"
    elif outcome.code == 0 and outcome.value is None:
        problem = "the slot returned 0 and no result", "write the result, or return -1"
    elif outcome.code == -1 and outcome.error is None:
        problem = "the slot returned -1 with no Python exception", "set one before returning"
    else:
        return outcome.code == 0
    raise StopCase((BREACH, *problem))


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {(str(error).splitlines() or [''])[0][:100]}"


def wrong_error_type(error: BaseException) -> Problems:
    if not isinstance(error, BufferError):
        yield (
            HAZARD,
            f"refused with {first_line(error)}",
            "raise BufferError, which consumers expect",
        )


def malformation(tensor: DLTensor) -> str | None:
    """What makes it unsafe to read."""
    if not 0 <= tensor.ndim <= 1024 or (tensor.ndim and not tensor.shape_pointer):
        return f"ndim is {tensor.ndim} with {'a' if tensor.shape_pointer else 'no'} shape"
    if min(tensor.shape, default=0) < 0 or not tensor.bits * tensor.lanes:
        return f"shape {tensor.shape} or dtype {tensor.dtype} is invalid"
    if (tensor.data or 0) < 4096 and 0 not in tensor.shape:
        return f"data is {tensor.data or 'NULL'} with shape {tensor.shape}"
    return None


def values_of(tensor: DLTensor) -> bytes | None:
    """None for what cannot be read from here, or not quickly."""
    readable = tensor.device_type in HOST_TYPES and tensor.bits * tensor.lanes % 8 == 0
    return tensor.read() if readable and math.prod(tensor.shape) <= _READ_LIMIT else None


@contextlib.contextmanager
def exported(obj: object) -> Iterator[Managed]:
    """A sound owning export. Stops the case quietly otherwise: `export.result` tells why."""
    outcome = table_with(type(obj), "export").export(obj)
    if outcome.code != 0 or outcome.value is None or malformation(outcome.value.tensor):
        raise StopCase
    try:
        yield outcome.value
    finally:
        outcome.value.delete()


def leak(step: Callable[[], object], remedy: str) -> Problems:
    """Only growth in every batch counts: caches fill once."""
    growth: list[int] = []
    for _ in range(4):
        if growth and growth[-1] >= _LEAK_BYTES_PER_CALL:
            gc.collect()  # cycles are no leak
        before = resident_bytes()
        for _ in range(_LEAK_CALLS):
            step()
        growth.append((resident_bytes() - before) // _LEAK_CALLS)
        if len(growth) > 1 and growth[-2] < _LEAK_BYTES_PER_CALL > growth[-1]:
            return
    if min(growth[-2:]) >= _LEAK_BYTES_PER_CALL:
        yield BREACH, f"memory grows by about {growth[-1]} bytes per call", remedy
