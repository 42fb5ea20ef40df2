"""TORCH_DLPACK_EXT_CHECK_OPS: each call is held against the operator's declaration."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .. import torch_internals
from ..schema.overlap import span_of, spans_meet
from ..schema.signature import tensors_in
from .kernel import Kernel
from .own_kernel import OwnKernel


def _as_bytes(memory: torch.Tensor, like: torch.Tensor, start: int) -> torch.Tensor:
    """With a last axis for the bytes of each element."""
    strides = [step * like.itemsize for step in like.stride()]
    return memory.as_strided((*like.shape, like.itemsize), (*strides, 1), start)


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """On the CPU, so that comparing needs no kernel and NaN equals itself."""
    if tensor.numel() == 0:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    size, span = tensor.itemsize, span_of(tensor)
    whole = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    whole.set_(tensor.untyped_storage(), tensor.storage_offset() * size, (len(span),), (1,))
    return _as_bytes(whole.to("cpu", copy=True), tensor, 0)


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized


def _may_change(tensor: torch.Tensor, mutated: list[torch.Tensor]) -> torch.Tensor:
    """Which of its bytes also belong to a mutated argument, as in `op(x, x)`."""
    own = span_of(tensor)
    near = [m for m in mutated if spans_meet(span_of(m), own)]
    if not near:
        return torch.tensor(False, device="cpu")
    spans = [own, *map(span_of, near)]
    start = min(span.start for span in spans)
    marks = torch.zeros(max(span.stop for span in spans) - start, dtype=torch.bool, device="cpu")
    for each in near:
        _as_bytes(marks, each, span_of(each).start - start).fill_(True)
    return _as_bytes(marks, tensor, own.start - start)


def _promised_result(overload: Any, values: Mapping[str, Any]) -> Any:
    def fake(real: Any) -> Any:
        if isinstance(real, list):
            return [*map(fake, real)]
        if not isinstance(real, torch.Tensor):
            return real
        return torch.empty_strided(real.shape, real.stride(), dtype=real.dtype, device=real.device)

    with torch_internals.new_fake_mode():
        return overload(**{name: fake(value) for name, value in values.items()})


def _mismatch(real: torch.Tensor, fake: torch.Tensor) -> str | None:
    def differ(left: Any, right: Any) -> bool:
        # A size that depends on the data is symbolic.
        return isinstance(right, int) and left != right

    if real.dtype != fake.dtype:
        return f"dtype {real.dtype}, but its fake has {fake.dtype}"
    if real.ndim != fake.ndim or any(map(differ, real.shape, fake.shape)):
        return f"shape {tuple(real.shape)}, but its fake has {tuple(fake.shape)}"
    if real.layout is not torch.strided or real.numel() == 0:
        return None
    axes = zip(real.shape, real.stride(), fake.stride(), strict=True)
    if any(size > 1 and differ(left, right) for size, left, right in axes):
        return f"strides {real.stride()}, but its fake has {fake.stride()}"
    return None


def _call_checked(
    kernel: OwnKernel, overload: Any, has_fake: bool, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    signature = kernel.signature
    bound = zip(signature.parameters, signature.bind(args, kwargs), strict=True)
    values = {each.name: value for each, value in bound}
    # Reading a tensor waits for the GPU, which would spoil a graph's capture.
    on_gpu = any(tensor.is_cuda for tensor in tensors_in(*values.values()))
    captured = on_gpu and torch.cuda.is_current_stream_capturing()
    tensors = [(p, t) for p in signature.parameters for t in tensors_in(values[p.name])]
    dense = [(each, tensor) for each, tensor in tensors if _is_dense(tensor)]
    mutated = [tensor for each, tensor in dense if each.is_mutated]
    before = [
        (
            each.name,
            tensor,
            (tensor.shape, tensor.stride()),
            _bytes_of(tensor),
            _may_change(tensor, mutated),
        )
        for each, tensor in dense
        if not each.is_mutated and not captured and not any(tensor is other for other in mutated)
    ]
    # Without the Python key, the call of the fake would reach the real kernel.
    has_fake &= len(dense) == len(tensors) and torch_internals.can_enter_modes()
    promised = _promised_result(overload, values) if has_fake else None
    result = kernel.call(*args, **kwargs)
    for name, tensor, layout, content, excused in before:
        if (tensor.shape, tensor.stride()) != layout or (
            (_bytes_of(tensor) != content) & ~excused
        ).any():
            raise RuntimeError(
                f"{overload.name()} changed its argument {name!r}, which it does not declare as "
                f"mutated; add {name!r} to mutates_args, and mark it Tensor(a!) in a written schema"
            )
    if not has_fake:
        return result
    reals, fakes = (
        tensors_in(*each) if isinstance(each, tuple) else tensors_in(each)
        for each in (result, promised)
    )
    problems = [
        f"result {at} has {found}"
        for at, found in enumerate(map(_mismatch, reals, fakes))
        if found is not None
    ]
    if len(reals) != len(fakes):
        problems = [f"it returned {len(reals)} tensors, but its fake returns {len(fakes)}"]
    if problems:
        raise RuntimeError(
            f"{overload.name()}: {problems[0]}; make the function of register_fake, "
            "or the entry of `outputs`, describe what the kernel returns"
        )
    return result


class CheckedKernel(Kernel):
    obstacle = "TORCH_DLPACK_EXT_CHECK_OPS is set"

    def __init__(self, kernel: OwnKernel, overload: Any, has_fake: Callable[[], bool]) -> None:
        super().__init__(kernel.function, kernel.signature, kernel.aliases)
        self._kernel, self._overload, self._has_fake = kernel, overload, has_fake

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        return _call_checked(self._kernel, self._overload, self._has_fake(), args, kwargs)
