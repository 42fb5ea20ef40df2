"""Rules about the attribute, the version chain and the slots."""

import contextlib
from collections.abc import Iterator

from _torch_dlpack_ext import tables
from _torch_dlpack_ext.tables import LEGACY_NAME, STANDARD_NAME

from ._case import Case, Problems, StopCase, table_with
from ._raw import Table
from ._report import BREACH, HAZARD, NOTE

_REQUIRED_SLOTS = {
    "allocate_slot": "managed_tensor_allocator",
    "export_slot": "managed_tensor_from_py_object_no_sync",
    "import_slot": "managed_tensor_to_py_object_no_sync",
    "stream_slot": "current_work_stream",
}


def _attribute(cls: type) -> Problems:
    standard, legacy = getattr(cls, STANDARD_NAME, None), getattr(cls, LEGACY_NAME, None)
    remedy = f"set {STANDARD_NAME} on the type to a capsule named dlpack_exchange_api"
    if standard is None or isinstance(standard, int):
        yield BREACH, f"{STANDARD_NAME} is {'missing' if standard is None else 'an int'}", remedy
        return
    try:
        address = tables.address_of(standard)
    except ValueError as error:
        yield BREACH, str(error).partition(";")[0], remedy
        return
    remedy = f"also set {LEGACY_NAME} to the table's address"
    if legacy is None:
        yield NOTE, "tvm-ffi 0.1.0 to 0.1.4 cannot see the table", remedy
    elif legacy != address:
        yield HAZARD, f"{LEGACY_NAME} is not the same table's address", remedy


def _version(cls: type) -> Problems:
    chain = None
    with contextlib.suppress(ValueError):
        chain = tables.version_chain(tables.address_of(tables.attribute_of(cls)))
    if chain is None:
        raise StopCase
    versions = [version for _, version in chain]
    if not chain or Table.from_address(chain[-1][0]).previous:
        yield BREACH, "the chain loops or leads to unreadable memory", "end prev_api with NULL"
    elif versions != sorted(set(versions), reverse=True):
        yield BREACH, f"the chain's versions are {versions}", "link only older tables as prev_api"
    elif not any(major == 1 for major, _ in versions):
        yield (
            BREACH,
            f"no table has major version 1: {versions}",
            "offer one, as prev_api if need be",
        )


def _slots(cls: type) -> Problems:
    table = table_with(cls)
    for field, name in _REQUIRED_SLOTS.items():
        if not getattr(table, field):
            yield BREACH, f"{name} is NULL", "fill it, if only with a function that fails"
    if not table.borrow_slot:
        yield NOTE, "the optional dltensor_from_py_object_no_sync is NULL", ""


def cases(owners: list[type]) -> Iterator[Case]:
    for cls in owners:
        yield Case("table.attribute", cls.__name__, _attribute, (cls,))
        yield Case("table.version", cls.__name__, _version, (cls,))
        yield Case("table.slots", cls.__name__, _slots, (cls,))
