"""Rules about importing foreign tensors, good and malformed."""

import gc
from collections.abc import Iterator
from typing import Any

from ._case import Case, Problems, StopCase, exported, first_line, leak, succeeded, table_with
from ._raw import READ_ONLY, Foreign
from ._report import BREACH, HAZARD, NOTE, WRONG_VALUE

_PLAIN: dict[str, Any] = {"shape": (2, 3), "strides": (3, 1)}
# NULL strides were allowed up to version 1.1.
_NO_STRIDES: dict[str, Any] = {"strides": None, "version": (1, 1)}
_GOOD: dict[str, dict[str, Any]] = {
    "row-major": {},
    "strided": {"strides": (1, 4)},
    "byte_offset": {"byte_offset": 16},
    "NULL strides": _NO_STRIDES,
    "NULL strides and byte_offset": {**_NO_STRIDES, "byte_offset": 16},
    "NULL deleter": {"deleter": False},
    "0-d": {"shape": None, "strides": None},
    "no elements": {"shape": (0, 3), "data": None},
    "read-only": {"flags": READ_ONLY},
    "later minor version": {"version": (1, 99)},
    "negative stride": {"strides": (3, -1), "byte_offset": 16},
}
_MALFORMED: dict[str, dict[str, Any]] = {
    "major version 2": {"version": (2, 0)},
    "unknown dtype": {"dtype": (200, 32, 1)},
    "NULL data": {"data": None},
    "negative size": {"shape": (-2, 3)},
    "size overflow": {"shape": (2**62, 3)},
    "negative ndim": {"ndim": -1},
    "NULL shape": {"shape": None, "ndim": 2},
}


def _deleter_calls(foreign: Foreign) -> Problems:
    """Once the imported object is gone."""
    if foreign.managed.deleter and foreign.deleted == 0:
        gc.collect()
    if foreign.managed.deleter and foreign.deleted != 1:
        yield (
            BREACH,
            f"the deleter ran {foreign.deleted} times",
            "call it once, when the memory is free",
        )


def _good(cls: type, changes: dict[str, Any]) -> Problems:
    foreign = Foreign(**{**_PLAIN, **changes})
    source = foreign.managed.tensor
    outcome = table_with(cls, "import").import_(foreign.managed)
    if not succeeded(outcome):
        # Few frameworks can hold a negative stride, and a clean refusal is the right answer.
        refused = f"refused ({first_line(outcome.error)})"
        if min(source.strides, default=0) < 0:
            yield NOTE, refused, ""
        else:
            yield HAZARD, refused, "accept it: the specification allows it"
        return
    early = foreign.deleted
    with exported(outcome.value) as again:
        tensor = again.tensor
        if (tensor.shape, tensor.dtype, tensor.read()) != (
            source.shape,
            source.dtype,
            source.read(),
        ):
            yield WRONG_VALUE, "the object has other values", "honour byte_offset and the strides"
        elif early and tensor.start == source.start:
            yield BREACH, "the deleter ran while the object uses the memory", "call it afterwards"
    outcome.value = None
    yield from _deleter_calls(foreign)


def _malformed(cls: type, changes: dict[str, Any]) -> Problems:
    foreign = Foreign(**{**_PLAIN, **changes})
    outcome = table_with(cls, "import").import_(foreign.managed)
    if succeeded(outcome):
        # The specification says what to do about the version only.
        severity = BREACH if foreign.managed.major != 1 else HAZARD
        yield severity, "accepted", "validate the tensor, and raise BufferError"
    elif foreign.deleted > 1:
        yield from _deleter_calls(foreign)


def _who_frees(cls: type) -> Problems:
    table = table_with(cls, "import")
    for name in ("unknown dtype", "major version 2"):
        foreign = Foreign(**{**_PLAIN, **_MALFORMED[name]})
        if table.import_(foreign.managed).code != 0:
            who = "the table calls the deleter" if foreign.deleted else "the caller must free"
            yield NOTE, f"after a failed import, {who}", ""
            return


def _leak(cls: type) -> Problems:
    table, foreign = table_with(cls, "import"), Foreign(**_PLAIN)
    if table.import_(foreign.managed).code != 0:
        raise StopCase
    yield from leak(lambda: table.import_(foreign.managed), "return the object's only reference")


def cases(owners: list[type]) -> Iterator[Case]:
    for cls in owners:
        prefix = f"{cls.__name__}, " if len(owners) > 1 else ""
        for name, changes in _GOOD.items():
            yield Case("import.good", prefix + name, _good, (cls, changes))
        for name, changes in _MALFORMED.items():
            yield Case("import.malformed", prefix + name, _malformed, (cls, changes))
        yield Case("import.ownership", cls.__name__, _who_frees, (cls,))
        yield Case("import.leak", cls.__name__, _leak, (cls,))
