"""Autograd sees single tensors only, so lists of them are spread out and gathered again."""

from collections.abc import Iterable, Sequence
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
