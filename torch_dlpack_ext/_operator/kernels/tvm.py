"""tvm-ffi functions as kernels. Nothing here imports tvm-ffi before the user has."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch

from _torch_dlpack_ext import library

from ..native import native
from ..schema.signature import Signature
from .compilers import adds_nothing


def is_function(kernel: object) -> bool:
    tvm_ffi = sys.modules.get("tvm_ffi")
    return tvm_ffi is not None and isinstance(kernel, tvm_ffi.Function)


def _to_torch(value: Any) -> Any:
    import tvm_ffi

    if isinstance(value, tvm_ffi.Tensor):
        return (library.loaded or torch).from_dlpack(value)
    if isinstance(value, tvm_ffi.dtype):
        # The two libraries' names differ for packed types.
        return getattr(torch, str(value).replace("fnx2", "fn_x2"), value)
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
        self.is_native = self.is_plain and library.knows_tvm_ffi() and bool(function.__chandle__())
        self.has_several_results = len(signature.results) > 1

    def convert(self, result: Any) -> Any:
        if result is None or isinstance(result, torch.Tensor):
            return result
        result = _to_torch(result)
        is_several = self.has_several_results and isinstance(result, list)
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
