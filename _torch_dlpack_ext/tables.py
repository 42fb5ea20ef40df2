"""Reading the exchange table of any type, also where our library is missing."""

import ctypes
import functools
import os
import struct
import sys
from typing import Any

STANDARD_NAME = "__dlpack_c_exchange_api__"
LEGACY_NAME = "__c_dlpack_exchange_api__"
_CAPSULE_NAME = b"dlpack_exchange_api"


@functools.cache
def c_api(name: str, result: Any, *arguments: Any) -> Any:
    """With a prototype of our own: those on ctypes.pythonapi are shared with everyone."""
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


@functools.cache
def _immortal_capsule_name() -> bytes:
    # A capsule only points at its name, and may outlive this module.
    c_api("Py_IncRef", None, ctypes.py_object)(_CAPSULE_NAME)
    return _CAPSULE_NAME


def as_capsule(address: int) -> Any:
    new = c_api(
        "PyCapsule_New", ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
    )
    return new(address, _immortal_capsule_name(), None)


def address_of(table: object) -> int:
    """Of a table in either form. Raises ValueError for anything else."""
    if type(table) is int:
        if not 0 < table <= sys.maxsize:
            raise ValueError(f"the exchange table's address is {table}; publish a real table's")
        return table
    if type(table).__name__ != "PyCapsule":
        raise ValueError(f"the exchange table is a {type(table).__name__}; publish a capsule")
    name = c_api("PyCapsule_GetName", ctypes.c_char_p, ctypes.py_object)(table)
    if name != _CAPSULE_NAME:
        raise ValueError(
            f"the exchange table's capsule is named {name!r}; name it {_CAPSULE_NAME!r}"
        )
    pointer = c_api("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return int(pointer(table, name))


def attribute_of(cls: type) -> Any:
    """From the most derived class that has either name, so that a subclass's own table wins."""
    for base in cls.__mro__:
        for name in (STANDARD_NAME, LEGACY_NAME):
            if name in vars(base):
                return getattr(cls, name)
    return None


def capsule_of(cls: type) -> Any:
    table = attribute_of(cls)
    if table is None:
        return None
    address = address_of(table)
    return as_capsule(address) if isinstance(table, int) else table


def _read(address: int, size: int) -> bytes:
    """Through the kernel, so that someone's bad address is an OSError and not a crash."""
    if sys.platform == "win32":
        return ctypes.string_at(address, size)
    source, sink = os.pipe()
    try:
        os.write(sink, (ctypes.c_char * size).from_address(address))
        return os.read(source, size)
    finally:
        os.close(source)
        os.close(sink)


def version_chain(address: int) -> list[tuple[int, tuple[int, int]]]:
    """Address and version of each table along prev_api, up to a loop or an unreadable one."""
    header = struct.Struct("IIP")
    chain: dict[int, tuple[int, int]] = {}
    while address and address not in chain:
        try:
            major, minor, previous = header.unpack(_read(address, header.size))
        except (OSError, struct.error):
            break
        chain[address] = (major, minor)
        address = previous
    return list(chain.items())


def current_stream(address: int, device_type: int, device_id: int) -> int:
    """Calls the last of the table's five slots, and raises its error."""
    *_, slot = struct.unpack("IIP5P", _read(address, struct.calcsize("IIP5P")))
    call = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int32, ctypes.c_int32, ctypes.c_void_p)(slot)
    call(device_type, device_id, ctypes.byref(stream := ctypes.c_void_p()))
    return stream.value or 0
