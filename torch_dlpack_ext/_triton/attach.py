"""Puts our methods on Triton's classes once the program has imported it, and takes them off."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

from . import known

NAMESPACE = "triton"


def is_imported() -> bool:
    return sys.modules.get(NAMESPACE) is not None


class _Arrival:
    """A finder that finds nothing. It only has Triton's own loader tell us when that is done."""

    def __init__(self) -> None:
        self.listeners: list[Callable[[], None]] = []
        self._is_asking = False

    def find_spec(self, name: str, *_: object) -> Any:
        if name != NAMESPACE or self._is_asking:
            return None
        self._is_asking = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_asking = False

        def exec_module(module: object) -> None:
            del spec.loader.exec_module
            spec.loader.exec_module(module)
            with contextlib.suppress(Exception):  # the import must not fail for us
                self._announce()

        if getattr(getattr(spec, "loader", None), "name", None) == name:  # no other module's loader
            spec.loader.exec_module = exec_module
        return spec

    def _announce(self) -> None:
        is_needed = bool(self.listeners) and not is_imported()
        if is_needed != (self in sys.meta_path):
            # A new list, since another thread may be going through the old one.
            sys.meta_path = [self] * is_needed + [it for it in sys.meta_path if it is not self]
        for listener in self.listeners if is_imported() else ():
            listener()

    def listen(self, listener: Callable[[], None], is_wanted: bool) -> None:
        """The listener is called once Triton is there, and may be called again."""
        self.listeners = [each for each in self.listeners if each != listener]
        self.listeners += [listener] * (is_wanted and known.obstacle_here() is None)
        self._announce()


arrival = _Arrival()
_is_wanted = False


def _update() -> None:
    if isinstance(launches := known.launches(), known.Launches):
        for cls, name, theirs, ours in launches.methods:
            # Someone may have wrapped ours since, and then keeps it.
            if vars(cls)[name] is (theirs if _is_wanted else ours):
                setattr(cls, name, ours if _is_wanted else theirs)


def is_wanted() -> bool:
    return _is_wanted


def take_launches(wanted: bool) -> None:
    global _is_wanted
    was_listening, _is_wanted = _update in arrival.listeners, wanted
    arrival.listen(_update, wanted)
    if was_listening and is_imported():
        _update()


def why_not() -> str | None:
    """None while we take Triton's launches, or will once the program imports it."""
    if not _is_wanted:
        return 'accelerate("triton") has not been called'
    if not is_imported() and importlib.util.find_spec(NAMESPACE) is None:
        return "Triton is not installed"
    if (obstacle := known.obstacle_here()) or not is_imported():
        return obstacle
    if isinstance(launches := known.launches(), str):
        return launches
    if sys.modules[NAMESPACE].knobs.runtime.interpret:
        return "Triton's interpreter is on"
    return None
