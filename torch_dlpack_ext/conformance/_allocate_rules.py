"""Rules about what a kernel call needs besides its arguments: the allocator and the stream."""

import ctypes
from collections.abc import Iterator
from typing import Any

from ._case import (
    Case,
    Problems,
    StopCase,
    exported,
    first_line,
    leak,
    malformation,
    succeeded,
    table_with,
)
from ._raw import CPU, HOST_TYPES, DLTensor, Outcome
from ._report import BREACH, HAZARD, WRONG_VALUE

_GOOD: dict[str, tuple[int, ...] | None] = {"2x3": (2, 3), "0-d": None, "no elements": (0, 3)}
_BAD: dict[str, dict[str, Any]] = {
    "negative size": {"shape": (-2, 3)},
    "size overflow": {"shape": (2**62, 3)},
    "out of memory": {"shape": (2**58,)},
    "unknown device": {"shape": (2, 3), "device": (99, 0)},
}


def _allocated(outcome: Outcome) -> bool:
    """Stops the case where the allocator breaks its convention."""
    calls = len(outcome.error)
    if outcome.code == 0 and outcome.value is None:
        problem = "the allocator returned 0 and no tensor", "write the result, or fail"
    elif calls != (0 if outcome.code == 0 else 1):
        problem = (
            f"it returned {outcome.code} after {calls} SetError calls",
            "call it once, on failure only",
        )
    elif calls and not all(outcome.error[0]):
        problem = f"SetError got {outcome.error[0]}", "pass error_ctx, a kind and a message"
    else:
        return outcome.code == 0
    raise StopCase((BREACH, *problem))


def _device_of(sample: object) -> tuple[int, int]:
    with exported(sample) as managed:
        return managed.tensor.device  # type: ignore[no-any-return]


def _good(sample: object, shape: tuple[int, ...] | None) -> Problems:
    table = table_with(type(sample), "allocate")
    wanted = DLTensor.make(shape, device=_device_of(sample))
    first, second = table.allocate(wanted), table.allocate(wanted)
    if not (_allocated(first) and _allocated(second)):
        yield (
            HAZARD,
            f"a float32 prototype was refused: {first.error or second.error}",
            "allocate it",
        )
        return
    got = first.value.tensor
    if flaw := malformation(got):
        yield BREACH, flaw, "describe real memory, or fail"
    elif (got.shape, got.dtype, got.device) != (wanted.shape, wanted.dtype, wanted.device):
        yield WRONG_VALUE, f"got {got.shape}, {got.dtype} on {got.device}", "follow the prototype"
    elif 0 not in got.shape:
        if got.start == second.value.tensor.start:
            yield WRONG_VALUE, "two live allocations share memory", "allocate anew at each call"
        elif got.strides != wanted.strides:
            yield (
                HAZARD,
                f"strides are {got.strides}",
                "allocate row-major memory, as kernels assume",
            )
        elif got.device_type in HOST_TYPES:
            ctypes.memset(got.start, 0, len(got.read()))
    for outcome in (first, second):
        outcome.value.delete(with_gil=False)


def _bad(cls: type, prototype: dict[str, Any]) -> Problems:
    outcome = table_with(cls, "allocate").allocate(DLTensor.make(**prototype))
    if _allocated(outcome):
        yield HAZARD, "the prototype was accepted", "validate it, and call SetError"
    elif (outcome.error[0][0] == "MemoryError") != (prototype is _BAD["out of memory"]):
        remedy = "use MemoryError for out of memory, and only for that"
        yield HAZARD, f"the error kind is {outcome.error[0][0]}", remedy


def _leak(cls: type) -> Problems:
    table, wanted = table_with(cls, "allocate"), DLTensor.make((2, 3))
    if table.allocate(wanted).value is None:
        raise StopCase
    yield from leak(lambda: table.allocate(wanted).value.delete(), "free the memory in the deleter")


def _stream(sample: object) -> Problems:
    device = _device_of(sample)
    outcome = table_with(type(sample), "stream").stream(*device)
    # Consumers need not ask about the CPU, but some do.
    severity = HAZARD if device[0] == CPU else BREACH
    if not succeeded(outcome):
        yield (
            severity,
            f"no stream for {device} ({first_line(outcome.error)})",
            "give NULL for none",
        )
    elif outcome.value == -1:
        yield (
            severity,
            "the slot returned 0 and wrote nothing",
            "write NULL where there is no stream",
        )
    elif device[0] == CPU and outcome.value:
        yield HAZARD, "the CPU's stream is not NULL", "write NULL"


def cases(owners: list[type], samples: list[object]) -> Iterator[Case]:
    for cls in owners:
        prefix = f"{cls.__name__}, " if len(owners) > 1 else ""
        sample = next(sample for sample in samples if type(sample) is cls)
        for name, shape in _GOOD.items():
            yield Case("allocate.good", prefix + name, _good, (sample, shape))
        for name, prototype in _BAD.items():
            yield Case("allocate.bad", prefix + name, _bad, (cls, prototype))
        yield Case("allocate.leak", cls.__name__, _leak, (cls,))
    for index, sample in enumerate(samples):
        yield Case("stream", f"sample {index}, {type(sample).__name__}", _stream, (sample,))
