"""The operators' part of our library, and keeping our own work out of a program's sight."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from _torch_dlpack_ext import library

from .torch_internals import names

if TYPE_CHECKING:
    from .native_types import Operators, TorchNamesSpec

Result = TypeVar("Result")


class ForkSafeLock:
    """A child of a fork starts with a free lock, since the parent's holder does not run there."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.RLock] = {}

    def __enter__(self) -> None:
        self._locks.setdefault(os.getpid(), threading.RLock()).acquire()

    def __exit__(self, *error: object) -> None:
        # The holder itself may have forked.
        if lock := self._locks.get(os.getpid()):
            lock.release()


# Guards all definitions and attachments. No call of an operator waits for it on a current route.
lock = ForkSafeLock()


_made: list[Operators] = []  # at most one


def native() -> Operators | None:
    """None where the library, its operators' part or one of torch's names is missing."""
    if not hasattr(library.usable, "operators") or names().missing:
        return None
    if not _made:
        with lock:
            if not _made and library.usable is not None:
                make: Callable[[TorchNamesSpec], Operators] = library.usable.operators
                _made.append(make(names()))
    return _made[0]


def required_native() -> Operators:
    module = native()
    assert module is not None
    return module


def unless_frames_are_hooked(
    usual: Callable[..., Result], hooked: Callable[..., Result]
) -> Callable[..., Result]:
    """A function that calls the second where Dynamo would compile its frame, or might."""
    module = native()
    return module.unless_frames_are_hooked(usual, hooked) if module else hooked


def hidden_from_dynamo(function: Callable[..., Result]) -> Callable[..., Result]:
    """Torch's own wrapper imports Dynamo and takes a microsecond, so it serves only when needed."""
    hidden: Callable[..., Result] = names().disable_dynamo(functools.partial(function))
    return unless_frames_are_hooked(function, hidden)


def unseen(function: Callable[..., Result]) -> Callable[..., Result]:
    """Runs it outside of Dynamo and of the caller's modes, transforms and hooks."""
    module = required_native()

    def call(*args: Any) -> Result:
        return module.call_as_new_thread(functools.partial(function, *args))

    return hidden_from_dynamo(call)
