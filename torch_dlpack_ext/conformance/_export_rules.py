"""Rules about exporting the target's samples."""

import sys
import threading
from collections.abc import Iterator
from typing import Any

from ._case import (
    Case,
    Problems,
    Samples,
    exported,
    first_line,
    leak,
    malformation,
    succeeded,
    table_with,
    values_of,
    wrong_error_type,
)
from ._raw import COPIED, HOST_TYPES, DLTensor, open_capsule
from ._report import BREACH, HAZARD, NOTE, WRONG_VALUE


def _result(samples: Samples, index: int) -> Problems:
    sample = samples()[index]
    outcome = table_with(type(sample), "export").export(sample)
    if not succeeded(outcome):
        yield NOTE, f"not exported, so not checked further ({first_line(outcome.error)})", ""
        yield from wrong_error_type(outcome.error)
        return
    managed = outcome.value
    if managed.major != 1:
        yield BREACH, f"the export has version {managed.major}.{managed.minor}", "write version 1.x"
    elif flaw := malformation(managed.tensor):
        yield BREACH, flaw, "describe real memory, or fail"
    elif managed.minor >= 2 and managed.tensor.ndim and not managed.tensor.strides_pointer:
        yield BREACH, "strides are NULL, which 1.2 and later forbid", "fill in row-major strides"
    elif managed.tensor.byte_offset and managed.tensor.device_type in HOST_TYPES:
        yield HAZARD, "byte_offset is not 0, and some consumers ignore it", "add it to data"
    if not managed.deleter:
        yield HAZARD, "the deleter is NULL, so nothing can be freed", "give a deleter"
    managed.delete()


def _any_result(samples: Samples, cls: type) -> Problems:
    """Most rules need an export, so without one a pass would mean nothing."""
    table = table_with(cls, "export")
    for sample in samples():
        if type(sample) is cls and succeeded(outcome := table.export(sample)):
            outcome.value.delete()
            return
    yield BREACH, "no sample of this type exports", "fix the slot, or give a sample that it takes"


def _difference(owned: DLTensor, other: DLTensor, may_be_copy: bool = False) -> str | None:
    if flaw := malformation(other):
        return flaw
    for field in ("shape", "dtype"):
        if getattr(owned, field) != getattr(other, field):
            return f"{field} {getattr(other, field)} against {getattr(owned, field)}"
    # Producers differ on whether pinned memory is a device of its own.
    if owned.device != other.device and not {owned.device_type, other.device_type} <= {*HOST_TYPES}:
        return f"device {other.device} against {owned.device}"
    if 0 in owned.shape:
        return None
    if may_be_copy and owned.start != other.start:
        return None if values_of(owned) == values_of(other) else "other values"
    axes = zip(owned.shape, owned.strides, other.strides, strict=True)
    if any(size > 1 and left != right for size, left, right in axes):
        return f"strides {other.strides} against {owned.strides}"
    return None if owned.start == other.start else "another address"


def _capsule_of(sample: Any) -> object:
    try:
        return sample.__dlpack__(max_version=(1, 3))
    except TypeError:
        return sample.__dlpack__()


def _agreement(samples: Samples, index: int) -> Problems:
    sample = samples()[index]
    table = table_with(type(sample), "export")
    remedy = "describe the object in one place, for all routes"
    with exported(sample) as owned:
        copied = bool(owned.flags & COPIED)
        if table.borrow_slot:
            borrowed = table.borrow(sample)
            if not succeeded(borrowed):
                yield HAZARD, f"exported but not lent ({first_line(borrowed.error)})", remedy
            elif difference := _difference(owned.tensor, borrowed.value, copied):
                yield WRONG_VALUE, f"the borrowed export has {difference}", remedy
        try:
            capsule = _capsule_of(sample)
        except Exception as error:
            yield NOTE, f"not compared with __dlpack__ ({first_line(error)})", ""
            return
        if difference := _difference(owned.tensor, open_capsule(capsule)[0], may_be_copy=True):
            yield WRONG_VALUE, f"__dlpack__ gives {difference}", remedy


def _lifetime(samples: Samples, index: int) -> Problems:
    sample = samples()[index]
    references = sys.getrefcount(sample)
    with exported(sample):
        pass
    if change := sys.getrefcount(sample) - references:
        remedy = "release in the deleter exactly what the export took"
        yield BREACH, f"export and deleter change the reference count by {change:+}", remedy
        return
    outcome = table_with(type(sample), "export").export(sample)
    tensor = outcome.value.tensor
    before = tensor.shape, tensor.strides, values_of(tensor)
    del sample
    if malformation(tensor) or (tensor.shape, tensor.strides, values_of(tensor)) != before:
        yield WRONG_VALUE, "the export changed when its source died", "hold the memory's owner"
    # The last reference now, as on a consumer's worker thread.
    thread = threading.Thread(target=outcome.value.delete, kwargs={"with_gil": False})
    thread.start()
    thread.join()


def _leak(samples: Samples) -> Problems:
    sample = samples()[0]
    with exported(sample):
        table = table_with(type(sample), "export")
    yield from leak(lambda: table.export(sample).value.delete(), "free the struct in the deleter")


def cases(samples: Samples, made: list[object]) -> Iterator[Case]:
    for index, sample in enumerate(made):
        label = f"sample {index}, {type(sample).__name__}"
        yield Case("export.result", label, _result, (samples, index))
        yield Case("export.agreement", label, _agreement, (samples, index))
        yield Case("export.lifetime", label, _lifetime, (samples, index))
    for cls in dict.fromkeys(map(type, made)):
        yield Case("export.result", f"any {cls.__name__}", _any_result, (samples, cls))
    yield Case("export.leak", "sample 0", _leak, (samples,))
