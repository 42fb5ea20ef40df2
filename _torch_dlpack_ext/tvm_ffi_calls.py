"""Making the calls of a tvm_ffi.Function in its place. Nothing here imports tvm-ffi.

csrc/table/tvm_ffi makes the calls. This file tells it how tvm-ffi treats each class, and checks
all that it relies on.
"""

from __future__ import annotations

import ctypes
import enum
import functools
import os
import struct
from typing import TYPE_CHECKING, Any

from . import tables

if TYPE_CHECKING:
    from ._native import Native

# tvm-ffi has changed a layout in a patch release, so each is tested before it is listed.
KNOWN_RELEASES = frozenset((0, 1, patch) for patch in range(9, 17))
_SYMBOLS = (
    "TVMFFIObjectDecRef",
    "TVMFFIEnvSetStream",
    "TVMFFIEnvSetDLPackManagedTensorAllocator",
    "TVMFFIStringFromByteArray",
    "TVMFFITensorToDLPackVersioned",
)
_FUNCTIONS = ("Array", "ArraySize", "ArrayGetItem", "ContainerFindFirstNonCPUDevice")
# tvm-ffi asks for these before it takes a number or a tuple for one.
_PROTOCOLS = (tables.STANDARD_NAME, "__tvm_ffi_object__", "__cuda_stream__", "__dlpack__")
_HEADER_BYTES = 24  # of an object in tvm-ffi's C interface
_SKIP_TABLES = "TVM_FFI_SKIP_DLPACK_C_EXCHANGE_API"

Kind = enum.IntEnum(
    "Kind", "OTHER TENSOR INT FLOAT TUPLE OBJECT CONTAINER CONSTANT HOLDER", start=0
)


def _pack(tvm_ffi: Any, value: Any) -> bytes | None:
    """A dtype or a device as tvm-ffi passes it, or None where it has no code for that."""
    if isinstance(value, tvm_ffi.Device):
        return struct.pack("iIii", 6, 0, value.dlpack_device_type(), value.index)
    try:
        dtype: Any = value if isinstance(value, str) else tvm_ffi.convert(value)
    except KeyError:
        return None
    return struct.pack("iIBBH4x", 5, 0, dtype.type_code, dtype.bits, dtype.lanes)


def _judge(tvm_ffi: Any, native: Native, torch: Any, cls: type) -> Kind:
    """In the order of tvm-ffi's own tests."""
    core = tvm_ffi.core
    if issubclass(cls, getattr(core, "CObject", core.Object)):
        has_table = hasattr(core, "CContainerBase") and issubclass(cls, core.CContainerBase)
        return Kind.CONTAINER if has_table else Kind.OBJECT
    if issubclass(cls, torch.Tensor):
        has_ours = getattr(cls, tables.STANDARD_NAME, None) is native.table
        is_plain = not hasattr(cls, "__tvm_ffi_object__") and os.environ.get(_SKIP_TABLES) != "1"
        return Kind.TENSOR if has_ours and is_plain else Kind.OTHER
    if any(hasattr(cls, name) for name in _PROTOCOLS):
        return Kind.OTHER
    # Apache TVM has a subclass for all devices.
    if cls in (torch.dtype, tvm_ffi.dtype) or issubclass(cls, tvm_ffi.Device):
        return Kind.CONSTANT
    if cls in (tvm_ffi.Shape, core.String):
        return Kind.HOLDER
    kinds = {core.PyNativeObject: Kind.OTHER, int: Kind.INT, float: Kind.FLOAT, tuple: Kind.TUPLE}
    return next((kind for base, kind in kinds.items() if issubclass(cls, base)), Kind.OTHER)


def _expect(holds: object, what: str) -> None:
    if not holds:
        raise ValueError(what)


def _field(wrapper: object, word: int, kind: Any = ctypes.c_void_p) -> Any:
    """As FfiWrapper in tvm_ffi_python.h has it."""
    offset = object.__basicsize__ + word * ctypes.sizeof(ctypes.c_void_p)
    _expect(offset + ctypes.sizeof(kind) <= type(wrapper).__basicsize__, "an object's size")
    return kind.from_address(id(wrapper) + offset).value


def _test_layouts(tvm_ffi: Any, relay: Any) -> None:
    _expect(_field(relay, 0) == relay.__chandle__(), "the place of an object's handle")
    for relay.release_gil in (True, False):
        _expect(_field(relay, 1, ctypes.c_int) == relay.release_gil, "the place of release_gil")
    _expect(type(tvm_ffi.Function.__call__) is type(type.__call__), "the kind of Function.__call__")


def _test_calls(tvm_ffi: Any, native: Native, torch: Any) -> None:
    """tvm-ffi's own call and ours each put the same values into an array, and take them out."""

    def ours(function: Any, *args: object) -> Any:
        return native.try_tvm_ffi_call(lambda: _expect(False, "a usual call"), function, args)

    def describe(value: Any) -> object:
        if isinstance(value, torch.Tensor):
            value = tvm_ffi.from_dlpack(native.to_dlpack(value))
        if isinstance(value, tvm_ffi.Tensor):
            data = ctypes.c_void_p.from_address(value.__chandle__() + _HEADER_BYTES).value
            return data, value.shape, value.strides, value.dtype, value.device
        return [*map(describe, value)] if isinstance(value, tvm_ffi.Array) else (type(value), value)

    make, get = map(tvm_ffi.get_global_func, ("ffi.Array", "ffi.ArrayGetItem"))
    values = [None, True, -3, 0.5, "a", "a" * 9, torch.int8, tvm_ffi.device("cuda", 1), [(1,)]]
    values += [tvm_ffi.Shape([2]), tvm_ffi.dtype("int8"), make]
    # tvm-ffi never forgets the table of a class, so it must not see torch.Tensor itself here.
    tensor = native.self_test()
    tensor.__class__ = type("Probe", (torch.Tensor,), {})
    values += [tensor] * (_judge(tvm_ffi, native, torch, type(tensor)) is Kind.TENSOR)
    theirs = make(*values)
    if _judge(tvm_ffi, native, torch, type(theirs)) is Kind.CONTAINER:
        _expect(_field(make(), 1) is None, "the place of a container's table")
        has_tensor = isinstance(values[-1], torch.Tensor)
        _expect(bool(_field(theirs, 1)) == has_tensor, "the place of a container's table")
    array = ours(make, *values)
    for at, value in enumerate(values):
        found, expected = describe(ours(get, array, at)), describe(get(theirs, at))
        _expect(found == expected, f"passing a {type(value).__name__}")


def introduce(tvm_ffi: Any, native: Native, torch: Any) -> str | None:
    """Tells the library of tvm-ffi, which stays as it is. Returns why it cannot be used."""
    release = (ctypes.c_uint32 * 3)()
    if hasattr(getattr(tvm_ffi, "LIB", None), "TVMFFIGetVersion"):
        tvm_ffi.LIB["TVMFFIGetVersion"](release)
    name = f"tvm-ffi {getattr(tvm_ffi, '__version__', '')}".strip()
    if tuple(release) not in KNOWN_RELEASES:
        return f"we know tvm-ffi 0.1.9 to 0.1.16, and this is {name}"
    try:
        relay = tvm_ffi.Function.__from_extern_c__(native.tvm_ffi_relay)
        _test_layouts(tvm_ffi, relay)
        addresses = [ctypes.cast(tvm_ffi.LIB[each], ctypes.c_void_p).value for each in _SYMBOLS]
        # The registry could be given other functions, so we keep these.
        relay.kept = [tvm_ffi.get_global_func(f"ffi.{it}", allow_missing=True) for it in _FUNCTIONS]
        addresses += [each.__chandle__() if each else 0 for each in relay.kept]
        judge = functools.cache(functools.partial(_judge, tvm_ffi, native, torch))
        library = struct.pack(f"{len(addresses)}P", *addresses)
        native.know_tvm_ffi(
            library, tvm_ffi.Function, relay, functools.partial(_pack, tvm_ffi), judge
        )
        _test_calls(tvm_ffi, native, torch)
    except Exception as error:
        return f"our self-test failed on {name}: {error}"
    return None


def take_calls(cls: type[object], native: Native, is_wanted: bool) -> None:
    """Of a class and its subclasses. One with a __call__ of its own keeps that."""
    native.take_tvm_ffi_calls(cls, is_wanted)
    for subclass in cls.__subclasses__():
        take_calls(subclass, native, is_wanted)
