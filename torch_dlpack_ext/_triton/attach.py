"""Puts our methods on Triton's classes once the program has imported it, and takes them off."""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

from _torch_dlpack_ext.arrival import Arrival

from . import known

NAMESPACE = "triton"
# Makes the function that is called in place of a `run`, ours or Triton's.
Observer = Callable[[known.Launches, Callable[..., Any]], Callable[..., Any]]

_is_wanted = False
_observer: Observer | None = None
_in_place: dict[tuple[type, str], object] = {}  # what we have last put under each name


def _attach() -> None:
    if known.obstacle_here() is None and isinstance(launches := known.launches(), known.Launches):
        for cls, name, theirs, ours in launches.methods:
            method = ours if _is_wanted else theirs
            if _observer is not None and name == "run":
                method = functools.partialmethod(_observer(launches, method))
            # Someone may have wrapped ours since, and then keeps it.
            if vars(cls).get(name) is _in_place.get((cls, name), theirs) is not method:
                delattr(cls, name) if method is None else setattr(cls, name, method)
                _in_place[cls, name] = method


_arrival = Arrival(NAMESPACE, _attach)


def _update() -> None:
    if _is_wanted or _observer or _in_place:
        _arrival.expect()
    else:
        _arrival.cancel()


def take_launches(is_wanted: bool) -> None:
    global _is_wanted
    _is_wanted = is_wanted
    _update()


def set_observer(observer: Observer | None) -> None:
    global _observer
    _observer = observer
    _update()


def why_not() -> str | None:
    """None while we take Triton's launches, or will once the program imports it."""
    if not _is_wanted:
        return 'accelerate("triton") has not been called'
    triton = sys.modules.get(NAMESPACE)
    if triton is None and importlib.util.find_spec(NAMESPACE) is None:
        return "Triton is not installed"
    if (obstacle := known.obstacle_here()) or triton is None:
        return obstacle
    if isinstance(launches := known.launches(), str):
        return launches
    return "Triton's interpreter is on" if triton.knobs.runtime.interpret else None
