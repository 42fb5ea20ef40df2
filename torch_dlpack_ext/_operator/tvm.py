"""tvm-ffi functions as kernels. Nothing here imports tvm-ffi before the user has."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from _torch_dlpack_ext import library

from .schema import ValueType

# The releases that csrc/operator/tvm_ffi_abi.h has been tested against.
KNOWN_RELEASES = frozenset((0, 1, patch) for patch in range(11, 17))
SYMBOLS = (
    "TVMFFIObjectDecRef",
    "TVMFFIEnvSetStream",
    "TVMFFIEnvSetDLPackManagedTensorAllocator",
    "TVMFFIStringFromByteArray",
    "TVMFFITensorToDLPackVersioned",
)


@dataclasses.dataclass(frozen=True)
class NativeFunction:
    """What the library needs to call a function through tvm-ffi's C ABI."""

    handle: int
    releases_gil: bool
    finish: Callable[[int], Any]
    array_handle: int
    symbols: bytes
    dtypes: dict[torch.dtype, int]
    owners: tuple[Any, ...]


def is_function(kernel: object) -> bool:
    tvm_ffi = sys.modules.get("tvm_ffi")
    return tvm_ffi is not None and isinstance(kernel, tvm_ffi.Function)


def _to_torch(value: Any) -> Any:
    import tvm_ffi

    if isinstance(value, tvm_ffi.Tensor):
        return (library.loaded or torch).from_dlpack(value)
    if isinstance(value, tvm_ffi.dtype):
        return getattr(torch, str(value), value)
    if isinstance(value, str):
        return str.__str__(value)
    return [_to_torch(item) for item in value] if isinstance(value, Sequence) else value


def _as_result(value: Any, results: Sequence[ValueType]) -> Any:
    if value is None or isinstance(value, torch.Tensor):
        return value
    value = _to_torch(value)
    return tuple(value) if len(results) > 1 and isinstance(value, list) else value


def as_python_kernel(function: Any, results: Sequence[ValueType]) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        # Keywords come in the order of the schema.
        return _as_result(function(*args, *kwargs.values()), results)

    return kernel


def _release() -> tuple[int, ...] | None:
    import tvm_ffi

    version = (ctypes.c_uint32 * 3)()
    if not hasattr(getattr(tvm_ffi, "LIB", None), "TVMFFIGetVersion"):
        return None
    tvm_ffi.LIB["TVMFFIGetVersion"](version)
    return tuple(version)


@functools.cache
def _packed_dtypes() -> dict[torch.dtype, int]:
    import tvm_ffi

    packed = {}
    for dtype in {value for value in vars(torch).values() if isinstance(value, torch.dtype)}:
        try:
            converted = tvm_ffi.convert(dtype)
        except (KeyError, ValueError):
            continue  # tvm-ffi's own call gives the error
        packed[dtype] = converted.type_code | converted.bits << 8 | converted.lanes << 16
    return packed


def as_native(function: Any, results: Sequence[ValueType]) -> NativeFunction | None:
    """None where the function has to be called as a Python object."""
    import tvm_ffi

    is_plain = type(function).__call__ is tvm_ffi.core.Function.__call__
    if library.loaded is None or not is_plain or _release() not in KNOWN_RELEASES:
        return None
    relay = tvm_ffi.Function.__from_extern_c__(library.loaded.tvm_ffi_relay())
    relay.release_gil = False
    array = tvm_ffi.get_global_func("ffi.Array")
    addresses = [ctypes.cast(tvm_ffi.LIB[name], ctypes.c_void_p).value for name in SYMBOLS]
    return NativeFunction(
        handle=function.__chandle__(),
        releases_gil=bool(function.release_gil),
        finish=as_python_kernel(relay, results),
        array_handle=array.__chandle__(),
        symbols=struct.pack(f"{len(addresses)}P", *addresses),
        dtypes=_packed_dtypes(),
        owners=(function, array),
    )
