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

from ..native import native
from ..schema.signature import Signature
from .compilers import adds_nothing

# The releases that csrc/operator/kernel/tvm_ffi_abi.h has been tested against.
KNOWN_RELEASES = frozenset((0, 1, patch) for patch in range(9, 17))
SYMBOLS = (
    "TVMFFIObjectDecRef",
    "TVMFFIEnvSetStream",
    "TVMFFIEnvSetDLPackManagedTensorAllocator",
    "TVMFFIStringFromByteArray",
    "TVMFFITensorToDLPackVersioned",
)


@dataclasses.dataclass(frozen=True)
class Abi:
    """What the library needs to call any function through tvm-ffi's C ABI."""

    relay: Callable[[int], Any]
    array: object
    array_handle: int
    symbols: bytes
    dtypes: dict[torch.dtype, int]


def is_function(kernel: object) -> bool:
    tvm_ffi = sys.modules.get("tvm_ffi")
    return tvm_ffi is not None and isinstance(kernel, tvm_ffi.Function)


def _release() -> tuple[int, ...] | None:
    import tvm_ffi

    version = (ctypes.c_uint32 * 3)()
    if not hasattr(getattr(tvm_ffi, "LIB", None), "TVMFFIGetVersion"):
        return None
    tvm_ffi.LIB["TVMFFIGetVersion"](version)
    return tuple(version)


def _pack(dtype: Any) -> int:
    return int(dtype.type_code | dtype.bits << 8 | dtype.lanes << 16)


@functools.cache
def _packed_dtypes() -> dict[torch.dtype, int]:
    import tvm_ffi

    packed = {}
    for dtype in {value for value in vars(torch).values() if isinstance(value, torch.dtype)}:
        try:
            packed[dtype] = _pack(tvm_ffi.convert(dtype))
        except (KeyError, ValueError):
            continue  # tvm-ffi's own call gives the error
    return packed


@functools.cache
def _abi(relay_address: int) -> Abi:
    import tvm_ffi

    relay = tvm_ffi.Function.__from_extern_c__(relay_address)
    relay.release_gil = False
    array = tvm_ffi.get_global_func("ffi.Array")
    addresses = [ctypes.cast(tvm_ffi.LIB[name], ctypes.c_void_p).value for name in SYMBOLS]
    symbols = struct.pack(f"{len(addresses)}P", *addresses)
    return Abi(relay, array, array.__chandle__(), symbols, _packed_dtypes())


def array_reader(value: object) -> tuple[Any, ...] | None:
    """For a tvm_ffi.Array: its class, and the addresses of the functions for its size and items."""
    tvm_ffi = sys.modules.get("tvm_ffi")
    if tvm_ffi is None or type(value) is not tvm_ffi.Array:
        return None
    if _release() not in KNOWN_RELEASES:
        return tvm_ffi.Array, 0, 0
    return tvm_ffi.Array, *(each.__chandle__() for each in _array_functions())


@functools.cache
def _array_functions() -> list[Any]:
    import tvm_ffi

    return [tvm_ffi.get_global_func(name) for name in ("ffi.ArraySize", "ffi.ArrayGetItem")]


def _to_torch(value: Any) -> Any:
    import tvm_ffi

    if isinstance(value, tvm_ffi.Tensor):
        return (library.loaded or torch).from_dlpack(value)
    if isinstance(value, tvm_ffi.dtype):
        # The two libraries' names differ for packed types.
        alike = (dtype for dtype, packed in _packed_dtypes().items() if packed == _pack(value))
        return getattr(torch, str(value), None) or next(alike, value)
    if isinstance(value, tvm_ffi.Device):
        kind = "cuda" if value.type == "rocm" else value.type
        return torch.device(kind) if kind == "cpu" else torch.device(kind, value.index)
    if isinstance(value, str):
        return str.__str__(value)
    return [_to_torch(item) for item in value] if isinstance(value, Sequence) else value


def _to_tvm_device(device: torch.device) -> Any:
    import tvm_ffi

    if device.type != "cuda":
        return tvm_ffi.device(device.type, device.index or 0)
    index = torch.cuda.current_device() if device.index is None else device.index
    return tvm_ffi.device("rocm" if torch.version.hip else "cuda", index)


def _is_same_view(left: object, right: torch.Tensor) -> bool:
    def layout(tensor: torch.Tensor) -> object:
        return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()

    return isinstance(left, torch.Tensor) and layout(left) == layout(right)


class Function:
    """The library calls it from these fields, and `call` serves where that cannot be done."""

    def __init__(self, function: Any, signature: Signature) -> None:
        self.function, self._signature, self._native = function, signature, native()
        self.written = signature.mutated
        self.needs_no_python = all(each.type.base != "Device" for each in signature.parameters)
        self.is_plain = adds_nothing(function, signature)
        self.abi = None
        if self._native is not None and self.is_plain and _release() in KNOWN_RELEASES:
            self.abi = _abi(self._native.tvm_ffi_relay)
            self.handle = function.__chandle__()
            self.releases_gil = bool(function.release_gil)

    def convert(self, result: Any) -> Any:
        if result is None or isinstance(result, torch.Tensor):
            return result
        result = _to_torch(result)
        is_several = len(self._signature.results) > 1 and isinstance(result, list)
        return tuple(result) if is_several else result

    def _prepare(self, value: Any, is_written: bool) -> Any:
        if isinstance(value, torch.device):
            return _to_tvm_device(value)
        if isinstance(value, list):
            return [self._prepare(item, is_written) for item in value]
        return value if is_written or not self._native else self._native.alias_for_reading(value)

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        values = [*args, *kwargs.values()]  # keywords come in the order of the schema
        prepared = (self._prepare(value, at in self.written) for at, value in enumerate(values))
        result = self.convert(self.function(*prepared))
        if not self._signature.returned or result is None:
            return result
        # A returned argument comes back as a new tensor, where torch wants the very object.
        results = [*self._signature.as_tuple(result)]
        for index, at in self._signature.returned.items():
            if index < len(results) and _is_same_view(results[index], values[at]):
                results[index] = values[at]
        return self._signature.as_result(results)
