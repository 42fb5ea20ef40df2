"""Gets our operators' declarations into the keys of Inductor's disk caches.

Those keys have only an operator's name, so after an edit they would serve code for the old schema,
dtype or gradient.
"""

import functools
import hashlib
import types
from collections.abc import Callable
from typing import Any

import torch

from .. import compiler_internals

_PLAIN = (type(None), bool, int, float, str, bytes, torch.dtype)
# A fake may call helpers, whose own helpers are followed only so far.
_DEPTH = 3

# Raise it when the same declarations come to be traced into another graph.
_TRACING = 2
_declarations: dict[str, Callable[[], object]] = {}


def _names_in(code: types.CodeType) -> list[str]:
    """Also those in its inner functions, generators and comprehensions."""
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]


def _spell(value: Any, depth: int) -> object:
    """The same in each process. A function is its code, and the plain values that this names."""
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, tuple):
        return [_spell(item, depth) for item in value]
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_names, _spell(value.co_consts, depth)
    if isinstance(value, functools.partial):
        return _spell((value.func, value.args, tuple(value.keywords.items())), depth)
    value = getattr(value, "__func__", value)
    if not isinstance(value, types.FunctionType) or depth == 0:
        return None
    named = [value.__globals__.get(name) for name in _names_in(value.__code__)]
    cells = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
    defaults = value.__defaults__, tuple((value.__kwdefaults__ or {}).items())
    return _spell((value.__code__, defaults, *cells, *named), depth - 1)


@functools.cache
def _digest() -> str:
    spelt = [(name, _spell(read(), _DEPTH)) for name, read in sorted(_declarations.items())]
    return hashlib.sha256(repr((_TRACING, spelt)).encode()).hexdigest()


def declare(name: str, read: Callable[[], object]) -> None:
    """Call it again after each change. `read` gives a tuple of texts and functions."""
    _declarations[name] = read
    _digest.cache_clear()


def publish() -> None:
    """The key covers all operators: one that only a backward calls is not traced after a hit."""
    compiler_internals.add_to_inductors_cache_keys(_digest())
