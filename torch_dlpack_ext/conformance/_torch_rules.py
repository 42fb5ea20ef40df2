"""Rules about torch's special tensors, whose memory is not simply their values."""

import ctypes
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ._case import Case, Problems, exported, first_line, succeeded, table_with, wrong_error_type
from ._report import HAZARD, WRONG_VALUE

Use = Callable[[torch.Tensor], None]
Maker = Callable[[Use], object]
"""Passes a tensor to its argument; some exist only inside a transform."""


class _Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *arguments: Any, **keywords: Any) -> Any:
        raise NotImplementedError


def _shrunk(size: int) -> torch.Tensor:
    view = torch.ones(4, 6)[2]
    view.untyped_storage().resize_(size)
    return view


def _inside(transform: Callable[..., Any]) -> Maker:
    def make(use: Use) -> object:
        def body(tensor: torch.Tensor) -> torch.Tensor:
            use(tensor)
            return tensor.sum()

        return transform(body)(torch.ones(2, 3))

    return make


_SIGNS: dict[str, Maker] = {
    "conjugate bit": lambda use: use(torch.tensor([1 + 2j]).conj()),
    "negative bit": lambda use: use(torch.tensor([1 + 2j]).conj().imag),
}
_NO_MEMORY: dict[str, Maker] = {
    "meta": lambda use: use(torch.empty(3, device="meta")),
    "ZeroTensor": lambda use: use(torch._efficientzerotensor(3)),
    "wrapper subclass": lambda use: use(torch.Tensor._make_wrapper_subclass(_Wrapper, (2, 3))),
    "freed storage": lambda use: use(_shrunk(0)),
    "short storage": lambda use: use(_shrunk(56)),
    "vmap": _inside(torch.vmap),
    "grad": _inside(torch.func.grad),
    "functionalize": _inside(torch.func.functionalize),
    "sparse": lambda use: use(torch.eye(2).to_sparse()),
    "nested": lambda use: use(torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])),
}
_CHANGES: dict[str, Callable[[torch.Tensor], object]] = {
    "t_()": torch.Tensor.t_,
    "set_()": lambda tensor: tensor.set_(torch.zeros(2, 3).untyped_storage()),
    ".data = ..., as in module.half()": lambda tensor: setattr(tensor, "data", tensor.half()),
}


def _must_refuse(make: Maker, message: str) -> Problems:
    table = table_with(torch.Tensor, "export")
    slots = [table.export, table.borrow] if table.borrow_slot else [table.export]
    outcomes: list[Any] = []
    make(lambda tensor: outcomes.extend(slot(tensor) for slot in slots))
    if any([succeeded(outcome) for outcome in outcomes]):  # noqa: C419
        yield WRONG_VALUE, message, "raise BufferError"
    else:
        yield from wrong_error_type(outcomes[0].error)


def _survives(change: Callable[[torch.Tensor], object]) -> Problems:
    source = torch.arange(6.0).reshape(2, 3).clone()
    with exported(source) as managed:
        tensor = managed.tensor
        before = tensor.shape, tensor.strides, tensor.read()
        change(source)
        if (tensor.shape, tensor.strides, tensor.read()) != before:
            yield WRONG_VALUE, "the export changed", "hold the storage, and copy shape and strides"


def _copy_on_write() -> Problems:
    sibling = torch.ones(4)
    with exported(torch._lazy_clone(sibling)) as managed:
        ctypes.memset(managed.tensor.start, 0, 16)
    if sibling.sum() != 4:
        yield WRONG_VALUE, "a write reached the sibling", "materialise the tensor first"


def _conventions() -> Problems:
    batch = torch.ones(4, 1, 6)[:1, :, :3]
    with exported(batch) as managed:
        if managed.tensor.strides != batch.stride():
            yield HAZARD, "the strides of size-1 axes are rewritten", "give Tensor.stride()"
    with exported(torch.ones(4)[2:2]) as managed:
        if managed.tensor.data:
            yield HAZARD, "data is not NULL without elements", "give NULL"


def _dtype(dtype: torch.dtype) -> Problems:
    table = table_with(torch.Tensor, "export", "import")
    outcome = table.export(torch.empty(2, dtype=dtype))
    if succeeded(outcome):
        outcome = table.import_(outcome.value)
    if not succeeded(outcome):
        yield HAZARD, f"no round trip ({first_line(outcome.error)})", "map the dtype both ways"
    elif outcome.value.dtype != dtype:
        yield WRONG_VALUE, f"it came back as {outcome.value.dtype}", "map the dtype both ways"


def cases() -> Iterator[Case]:
    for name, make in _SIGNS.items():
        yield Case("torch.sign", name, _must_refuse, (make, "exported with the wrong sign"))
    for name, make in _NO_MEMORY.items():
        yield Case("torch.memory", name, _must_refuse, (make, "exported without its memory"))
    for name, change in _CHANGES.items():
        yield Case("torch.lifetime", name, _survives, (change,))
    yield Case("torch.shared", "_lazy_clone", _copy_on_write)
    yield Case("torch.layout", "size 1 and size 0", _conventions)
    for name in ("bool", "uint16", "bfloat16", "complex32", "float8_e4m3fn", "float4_e2m1fn_x2"):
        if hasattr(torch, name):
            yield Case("torch.dtype", name, _dtype, (getattr(torch, name),))
