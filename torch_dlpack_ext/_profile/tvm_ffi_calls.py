"""Counts the bare calls of tvm-ffi functions, while our library has their slot."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable
from time import perf_counter_ns
from typing import Any

from _torch_dlpack_ext import library
from _torch_dlpack_ext.arrival import Arrival

from .._operator.native import unless_frames_are_hooked, unseen
from .clock import Clock
from .conversion_cost import cost_of
from .ledger import Outcome

_MODULE = "tvm_ffi.module"  # imported after torch, so we are in time for it


def _refuse() -> None:
    raise LookupError


class TvmFfiCalls:
    def __init__(self, clock: Clock) -> None:
        self._clock, self._arrival = clock, Arrival(_MODULE, self._watch_modules)
        self._undo = contextlib.ExitStack()
        self._searching_threads: set[int] = set()
        self._names: dict[int, str] = {}  # by the function's handle
        self._cost = functools.cache(unseen(self._measure))

    def start(self) -> None:
        self._try = library.obtain().try_tvm_ffi_call
        observe = unless_frames_are_hooked(self._observe, functools.partial(self._try, int))
        library.obtain().observe_tvm_ffi_calls(observe)
        self._arrival.expect()

    def stop(self) -> None:
        self._arrival.cancel()
        library.obtain().observe_tvm_ffi_calls(None)
        self._undo.close()

    def _watch_modules(self) -> None:
        """A function does not know its name, so we note that when a module hands it out."""

        def get_function(module: Any, name: str, *args: Any, **kwargs: Any) -> Any:
            library.knows_tvm_ffi()  # or the kernel's first call would not reach us
            function = own(module, name, *args, **kwargs)
            self._names[function.__chandle__()] = name
            return function

        own = (cls := sys.modules[_MODULE].Module).get_function
        cls.get_function = get_function
        self._undo.callback(setattr, cls, "get_function", own)
        library.knows_tvm_ffi()

    def _search(self, find: Callable[[Any], Any]) -> Any:
        """tvm-ffi's registry is read through tvm-ffi functions, which must not be counted."""
        self._searching_threads.add(thread := threading.get_ident())
        try:
            return find(sys.modules["tvm_ffi"].registry)
        finally:
            self._searching_threads.discard(thread)

    def _registered_name(self, handle: int, registry: Any) -> str | None:
        names = registry.list_global_func_names()
        return next(
            (it for it in names if registry.get_global_func(it).__chandle__() == handle), None
        )

    def _measure(self, arguments: int) -> float:
        nothing = self._search(lambda registry: registry.get_global_func("testing.nop"))
        return cost_of(lambda *values: self._try(int, nothing, values), arguments)

    def _is_taken(self, value: object) -> bool:
        with contextlib.suppress(LookupError):
            return (
                self._search(
                    lambda it: self._try(_refuse, it.get_global_func("testing.nop"), (value,))
                )
                is None
            )
        return False

    def _observe(self, function: Any, args: tuple[object, ...]) -> Any:
        def outcome() -> Outcome:
            if not declined:
                return Outcome(name, "ours", kind="tvm-ffi")
            others = (type(each).__name__ for each in args if not self._is_taken(each))
            reason = f"tvm-ffi converts an argument of the class {next(others, 'of the function')}"
            return Outcome(name, "registered", reason, "tvm-ffi")

        entered, handle, declined = perf_counter_ns(), function.__chandle__(), []
        call = functools.partial(self._try, lambda: declined.append(True), function, args)
        if threading.get_ident() in self._searching_threads:
            return call()
        if (name := self._names.get(handle, "")) == "":
            caller = sys._getframe(1)
            name = self._names[handle] = (
                getattr(function, "function_name", None)  # CuTe DSL's
                or self._search(functools.partial(self._registered_name, handle))
                or f"called in {caller.f_code.co_name}, line {caller.f_lineno}"
            )
        if name.startswith("ffi.") or self._clock.skips_call():
            return call()
        cost = self._cost(len(args))
        return self._clock.count(function, entered, call, outcome, lambda *_: (cost, cost))
