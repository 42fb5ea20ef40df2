"""Autograd sees single tensors only, so lists of them are spread out and gathered again."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

# For each value: the length of a list of tensors, or None for anything else.
Lengths = tuple[int | None, ...]


def flatten(values: Iterable[Any], are_lists: Iterable[bool]) -> tuple[list[Any], Lengths]:
    flat: list[Any] = []
    lengths = []
    for value, is_list in zip(values, are_lists, strict=False):
        lengths.append(len(value) if is_list and value is not None else None)
        flat += [value] if lengths[-1] is None else value
    return flat, tuple(lengths)


def regroup(flat: Sequence[Any], lengths: Lengths) -> tuple[Any, ...]:
    values, start = [], 0
    for length in lengths:
        values.append(flat[start] if length is None else [*flat[start : start + length]])
        start += 1 if length is None else length
    return tuple(values)


def map_kept(function: Callable[[Any], Any], value: Any) -> Any:
    """Looks inside plain containers, and makes a new one only where an item changes."""
    is_named_tuple = isinstance(value, tuple) and hasattr(value, "_make")
    if type(value) not in (list, tuple, dict) and not is_named_tuple:
        return function(value)
    old = [*value.values()] if type(value) is dict else value
    new = [map_kept(function, item) for item in old]
    if all(left is right for left, right in zip(old, new, strict=True)):
        return value
    make = value._make if is_named_tuple else type(value)
    return make(zip(value, new, strict=True) if type(value) is dict else new)
