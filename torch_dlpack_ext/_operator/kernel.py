"""A kernel in the forms that the two routes call."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch

from _torch_dlpack_ext import tables

from . import tvm, typed
from .schema import Signature


class LazyKernel:
    """A kernel that is compiled or loaded at its first call.

    `load` takes no arguments and returns the kernel. It runs at the first call with real tensors,
    and again only if it raised. A tvm-ffi function is from then on called as if it had been given
    itself.
    """

    def __init__(self, load: Callable[[], Callable[..., Any]]) -> None:
        if not callable(load):
            raise TypeError(f"LazyKernel got {load!r}; give a function that returns the kernel")
        self._load = load
        self._lock = threading.RLock()
        self._kernel: Callable[..., Any] | None = None

    def _loaded(self) -> Callable[..., Any]:
        with self._lock:
            if self._kernel is None:
                kernel = self._load()
                if not callable(kernel):
                    raise TypeError(f"{self._load!r} returned {kernel!r}; return the kernel")
                self._kernel = kernel
            return self._kernel

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._loaded()(*args, **kwargs)


class Kernel:
    function: Callable[..., Any]
    native: tvm.NativeFunction | None = None

    def __init__(
        self, given: Callable[..., Any], signature: Signature, on_load: Callable[[], None]
    ) -> None:
        def load_and_call(*args: Any, **kwargs: Any) -> Any:
            assert isinstance(given, LazyKernel)
            loaded = given._loaded()
            if self.function is load_and_call:
                self._adopt(loaded, signature)
                on_load()
            return self.function(*args, **kwargs)

        if not callable(given):
            raise TypeError(f"the kernel is {given!r}; give a function")
        self._adopt(load_and_call if isinstance(given, LazyKernel) else given, signature)

    def _adopt(self, function: Callable[..., Any], signature: Signature) -> None:
        if tvm.is_function(function):
            self.native = tvm.as_native(function, signature.results)
            function = tvm.as_python_kernel(function, signature.results)
        elif typed.is_typed(function) and tables.attribute_of(torch.Tensor) is None:
            function = typed.without_a_table(function)
        self.function = function
