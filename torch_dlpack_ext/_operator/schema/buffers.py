"""Whether the caller's buffers can take the place of an operator's outputs."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from ..torch_internals import is_traced
from .declaration import Declaration
from .named_sizes import spell_sizes
from .outputs import Layout
from .signature import tensors_in


def _bytes_in_storage(tensor: torch.Tensor) -> range:
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    first = int(tensor.storage_offset()) * tensor.itemsize
    return range(first, first + (reach + 1) * tensor.itemsize if tensor.numel() else first)


def _overlap(buffer: torch.Tensor, other: torch.Tensor) -> bool:
    if other.layout is not torch.strided or buffer.untyped_storage() is not other.untyped_storage():
        return False
    left, right = _bytes_in_storage(buffer), _bytes_in_storage(other)
    return max(left.start, right.start) < min(left.stop, right.stop)


def _mismatch(buffer: torch.Tensor, wanted: Layout) -> tuple[type[Exception], str] | None:
    if buffer.dtype != wanted.dtype:
        return TypeError, f"has dtype {buffer.dtype}, not {wanted.dtype}"
    if buffer.device != wanted.device:
        return ValueError, f"is on {buffer.device}, not on {wanted.device}"
    if tuple(buffer.shape) != tuple(wanted.shape):
        return ValueError, f"has shape {spell_sizes(buffer.shape)}, not {spell_sizes(wanted.shape)}"
    if buffer.layout is not torch.strided or not buffer.is_contiguous():
        return ValueError, "is not contiguous"
    return None


def check_buffers(declaration: Declaration, values: Sequence[Any], buffers: Sequence[Any]) -> None:
    """`values` are the operator's arguments. Raises where a buffer is missing or does not fit."""
    owner, names = declaration.signature.name, [*declaration.outputs.given]
    if any(each is None for each in buffers):
        raise TypeError(f"{owner}() got only some of the buffers {names}; pass all or none")
    for at, wanted in enumerate(declaration.outputs.layouts(values)):
        found = _mismatch(buffers[at], wanted)
        # A kernel counts on new memory for its outputs. A traced call is checked when it runs.
        others = itertools.chain(tensors_in(*values), buffers[:at])
        if (
            not found
            and not is_traced(buffers[at])
            and any(_overlap(buffers[at], it) for it in others)
        ):
            found = ValueError, "shares memory with another argument"
        if found:
            remedy = "pass a buffer like the result, or None to have one allocated"
            raise found[0](f"{owner}(): {names[at]} {found[1]}; {remedy}")
