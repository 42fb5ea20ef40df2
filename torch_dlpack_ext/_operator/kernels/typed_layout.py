"""The strides that a typed kernel refuses, for its fake. It follows dlx/typed/matching.h."""

from collections.abc import Sequence
from typing import Any

import torch

from ..torch_internals import is_known

Axes = Sequence[tuple[Any, Any]]
"""The size and the stride of each."""


def _has_one_stride(axes: Axes, step: Any = None) -> bool:
    """Whether one stride goes through them all, and is `step` if that is given."""
    for size, stride in reversed(axes):
        if step is None and not is_known(size == 1):
            step = stride
        if step is not None:
            if is_known(stride != step) and is_known(size != 1):
                return False
            step = step * size
    return True


def _may_overlap(axes: Axes) -> bool:
    """Whether an axis does not step over all that the axes with smaller strides reach."""
    long = [(size, stride) for size, stride in axes if is_known(size > 1)]
    for at, (_, stride) in enumerate(long):
        below = [
            (n, s) for other, (n, s) in enumerate(long) if other != at and is_known(s <= stride)
        ]
        if is_known(stride <= sum(s * (n - 1) for n, s in below)):
            return True
    return False


def layout_problem(tensor: torch.Tensor, strides: str, is_mutated: bool, merged: int) -> str | None:
    """The end of the kit's message. What depends on a tensor's data is left to the kernel.

    `strides` is "contiguous", "rows" or "any", and the first `merged` axes count as one.
    """
    axes = [*zip(tensor.shape, tensor.stride(), strict=True)]
    if _has_one_stride(axes, 1) or is_known(tensor.numel() == 0):
        return None
    if is_mutated and _may_overlap(axes):
        return "so its elements may overlap, but the kernel writes to it"
    if strides == "contiguous":
        return "but must be contiguous"
    if not _has_one_stride(axes[:merged]):
        return "so its leading axes cannot count as one"
    if strides == "rows" and not _has_one_stride(axes if merged == len(axes) else axes[-1:], 1):
        return "but its last axis must be contiguous"
    return None
