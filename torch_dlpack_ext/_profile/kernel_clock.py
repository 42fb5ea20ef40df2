"""Timing the users' functions behind operators, wherever torch or we keep them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from .._operator import torch_internals, torch_kernels
from .._operator.kernels.own_kernel import OwnKernel
from .._operator.routes.attach import Attachment
from .clock import Function

# Puts the second function in place of the first, if that is still there.
Exchange = Callable[[Function, Function], object]


def _in_attribute(owner: object, name: str) -> tuple[Function, Exchange]:
    def exchange(old: Function, new: Function) -> None:
        if getattr(owner, name) is old:
            setattr(owner, name, new)

    return getattr(owner, name), exchange


def _in_dict(owner: dict[Any, Function], key: object) -> tuple[Function, Exchange]:
    def exchange(old: Function, new: Function) -> None:
        if owner[key] is old:
            owner[key] = new

    return owner[key], exchange


def _locate(attachment: Attachment, device_type: str, entry: Function) -> tuple[Function, Exchange]:
    """`entry` is the dispatcher's. Torch's wrappers of the user's function count as dispatch."""
    if found := torch_kernels.definition_behind(entry):
        functions, key = torch_internals.backend_functions(found[0]), found[1]
        owner = getattr(functions[key], "__self__", None)
        if isinstance(owner, OwnKernel):
            return _in_attribute(owner, "function")
        cell = torch_kernels.function_cell(functions[key])
        return _in_dict(functions, key) if cell is None else _in_attribute(cell, "cell_contents")
    if (cell := torch_kernels.function_cell(entry)) is not None:
        return _in_attribute(cell, "cell_contents")

    def exchange(old: Function, new: Function) -> None:
        if attachment.is_attached:
            attachment.route.exchange_kernel(device_type, old, new)

    return entry, exchange


class KernelClocks:
    def __init__(self, timed: Callable[[Function], Function]) -> None:
        self._timed = timed
        self._wrappers: dict[int, Function] = {}
        self._undo: list[Callable[[], object]] = []

    def add(self, attachment: Attachment) -> None:
        for device_type in [*attachment.spec.python_kernels]:
            entry = attachment.spec.python_kernels[device_type]
            function, exchange = _locate(attachment, device_type, entry)
            if id(function) in self._wrappers:
                continue
            wrapper = self._timed(function)
            self._wrappers[id(wrapper)] = wrapper
            exchange(function, wrapper)
            attachment.renew()
            self._undo.append(functools.partial(exchange, wrapper, function))

    def remove_all(self) -> None:
        while self._undo:
            self._undo.pop()()
        self._wrappers.clear()
