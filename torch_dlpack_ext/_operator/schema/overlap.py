"""Whether dense tensors share memory. The twin of dlx/core/overlap.h, which needs no library."""

import torch

from .. import torch_internals
from ..torch_internals import hint_of
from .signature import tensors_in

_MOST_TRIES = 10_000  # only strides that no slicing of one tensor gives need more


def span_of(tensor: torch.Tensor) -> range:
    """The addresses from its first byte to its last. A storage without memory starts at 0."""
    if hint_of(tensor.numel()) == 0:
        return range(0)
    first = (
        torch_internals.data_address(tensor) + hint_of(tensor.storage_offset()) * tensor.itemsize
    )
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return range(first, first + (hint_of(reach) + 1) * tensor.itemsize)


def spans_meet(left: range, right: range) -> bool:
    return max(left.start, right.start) < min(left.stop, right.stop)


def _can_add_up_to(distance: int, left: torch.Tensor, right: torch.Tensor) -> bool:
    """Whether steps along the axes of both, and inside one element of each, make that distance."""
    counts = {1: left.itemsize + right.itemsize - 2}  # by the step in bytes
    for tensor in (left, right):
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
            step = hint_of(stride) * tensor.itemsize
            counts[step] = counts.get(step, 0) + hint_of(size) - 1
    axes: list[tuple[int, int]] = []
    for step, count in sorted(item for item in counts.items() if all(item)):
        if axes and step % axes[-1][0] == 0 and step // axes[-1][0] <= axes[-1][1] + 1:
            # It leaves no gap in the finer axis, so it only lengthens that.
            finer, times = axes.pop()
            step, count = finer, times + step // finer * count
        axes.append((step, count))
    rests = {distance}
    while axes:
        step, count = axes.pop()
        reach = sum(finer * times for finer, times in axes)
        choices = [
            (rest, range(max(0, -((reach - rest) // step)), min(count, rest // step) + 1))
            for rest in rests
        ]
        if sum(len(times) for _, times in choices) > _MOST_TRIES:
            return True
        rests = {rest - each * step for rest, times in choices for each in times}
    return 0 in rests


def share_a_byte(written: torch.Tensor, other: torch.Tensor) -> bool:
    """Exact, so the columns of one matrix share none. Both may be inside torch.func's wrappers."""
    written, other = map(torch_internals.innermost, (written, other))
    if not all(each.layout is torch.strided and not each.is_nested for each in (written, other)):
        return False
    if written.untyped_storage() is not other.untyped_storage():
        if written.device != other.device or not torch_internals.data_address(written):
            return False
        written.data_ptr()  # the write would first give a lazy clone memory of its own
    left, right = span_of(written), span_of(other)
    return spans_meet(left, right) and _can_add_up_to(right[-1] - left.start, written, other)


def storages_of(*values: object) -> list[int]:
    """An identity for the storage of each dense tensor, which holds while the tensor lives."""
    dense = (each for each in tensors_in(*values) if each.layout is torch.strided)
    return [id(torch_internals.innermost(each).untyped_storage()) for each in dense]
