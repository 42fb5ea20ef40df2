"""Gets our operators' declarations into the keys of Inductor's disk caches.

Those keys have only an operator's name, so after an edit they would serve code for the old schema,
dtype or gradient.
"""

from __future__ import annotations

import functools
import hashlib
import types
from collections.abc import Callable
from typing import Any

import torch

from .. import torch_internals

_PLAIN = (type(None), bool, int, float, str, bytes, torch.dtype)
# A fake may call helpers, whose own helpers are followed only so far.
_DEPTH = 3

_declarations: dict[str, Callable[[], object]] = {}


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
    named = [value.__globals__.get(name) for name in value.__code__.co_names]
    cells = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
    return _spell((value.__code__, value.__defaults__, *cells, *named), depth - 1)


@functools.cache
def _digest() -> str:
    spelt = [(name, _spell(read(), _DEPTH)) for name, read in sorted(_declarations.items())]
    return hashlib.sha256(repr(spelt).encode()).hexdigest()


def declare(name: str, read: Callable[[], object]) -> None:
    """Call it again after each change. `read` gives a tuple of texts and functions."""
    _declarations[name] = read
    _digest.cache_clear()


def noting_declarations(fake: Callable[..., Any]) -> Callable[..., Any]:
    """A compiler runs an operator's fake before it looks for a graph in its caches.

    The key covers all operators, since one that only a backward calls is not traced after a hit.
    """

    @functools.wraps(fake)
    def noting(*args: Any, **kwargs: Any) -> Any:
        torch_internals.add_to_inductors_cache_keys(_digest)
        return fake(*args, **kwargs)

    return noting
