"""Whether the caller's buffers can take the place of an operator's outputs."""

from collections.abc import Sequence
from typing import Any

import torch

from ..torch_internals import is_traced
from .declaration import Declaration
from .named_sizes import spell_sizes
from .outputs import Layout
from .overlap import share_a_byte
from .signature import tensors_in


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


def check_buffers(
    declaration: Declaration, values: Sequence[Any], buffers: Sequence[Any]
) -> list[Layout]:
    """Raises where a buffer does not fit, and returns each output's layout.

    `values` are the operator's arguments. A buffer that the caller has left out is None.
    """
    owner, layouts = declaration.signature.name, declaration.outputs.layouts(values)
    for at, (name, buffer) in enumerate(zip(declaration.outputs.given, buffers, strict=True)):
        found = None if buffer is None else _mismatch(buffer, layouts[at])
        # A kernel counts on new memory for its outputs. A traced call is checked when it runs.
        is_real = not (found or buffer is None or is_traced(buffer))
        if is_real and any(share_a_byte(buffer, it) for it in tensors_in(*values, buffers[:at])):
            found = ValueError, "shares memory with another argument"
        if found:
            remedy = "pass a buffer like the result, or None to have one allocated"
            raise found[0](f"{owner}(): {name} {found[1]}; {remedy}")
    return layouts
