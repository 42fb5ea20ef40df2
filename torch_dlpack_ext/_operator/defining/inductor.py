"""Faults of Inductor's that would give one of our operators wrong values, as they do torch's own.

Three of its steps get a wrapper, which does nothing for any other operator.
"""

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch

from _torch_dlpack_ext.fingerprint import torch_release

from .. import compiler_internals, torch_internals
from ..schema.signature import Signature
from ..torch_internals import is_known
from . import cache_key

ALIASES = "written_aliases"
"""A helper's parameter, with a bit for each input that the program lets alias, the last first."""
mutating: dict[str, Signature] = {}
"""Our operators that mutate, and their helpers, by their schemas."""

_BASES = "_all_bases"  # where a functional call has what it mutates, from torch 2.6
_ENUMERATIONS = ("ScalarType", "Layout", "MemoryFormat")


def _signature_of(target: Any) -> Signature | None:
    is_overload = isinstance(target, torch_internals.names().overload_type)
    return mutating.get(str(torch_internals.schema_of(target))) if is_overload else None


def _for_each(function: Callable[[Any], Any], value: Any) -> Any:
    """For an argument that is a tensor, None or a list of those."""
    if isinstance(value, list | tuple):
        return [_for_each(function, item) for item in value]
    return None if value is None else function(value)


def _chain_of(node: Any) -> list[Any]:
    """The node, then each that it is a view of. The last one owns the memory."""
    maker = node.args[0] if node.target is operator.getitem else node
    return [node, *_chain_of(maker.args[0])] if getattr(maker.target, "is_view", False) else [node]


def _is_seen_elsewhere(node: Any) -> bool:
    readers = [it for it in node.users if not isinstance(it.meta.get("val"), torch.SymInt)]
    return node.op != "call_function" or len(readers) > 1


def _restore_clones(call: Any, signature: Signature) -> None:
    owners = set()

    def clone(node: Any) -> Any:
        with call.graph.inserting_before(call), node.meta["val"].fake_mode:
            copy = call.graph.call_function(torch.ops.aten.clone.default, (node,))
            copy.meta["val"] = node.meta["val"].clone()
        return copy

    def as_written(node: Any) -> Any:
        # It was traced as no view, but a matrix product ends in one of its own.
        written = clone(node) if any(map(_is_seen_elsewhere, _chain_of(node)[1:])) else node
        owners.add(_chain_of(written)[-1])
        return written

    def as_read(node: Any) -> Any:
        return clone(node) if _chain_of(node)[-1] in owners else node

    def change(name: str, function: Callable[[Any], Any]) -> None:
        if name in call.kwargs:
            call.update_kwarg(name, _for_each(function, call.kwargs[name]))

    for name in (_BASES, *(signature.parameters[at].name for at in signature.mutated)):
        change(name, as_written)
    for bit, each in enumerate(reversed(signature.parameters)):
        is_read = each.type.base == "Tensor" and not each.is_mutated
        if is_read and not call.kwargs.get(ALIASES, 0) >> bit & 1:
            change(each.name, as_read)


def _before_choosing_in_place(torchs: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """By now Inductor has dropped the clones in `op_(x.clone(), x)` and in `op_(x[1:].clone())`.

    The kernel would overwrite what it reads, or the caller's `x`.
    """
    for graph in (it for it in (*args, *kwargs.values()) if isinstance(it, torch.fx.Graph)):
        for node in [*graph.nodes]:
            if node.args and (signature := _signature_of(node.args[0])):
                _restore_clones(node, signature)
    return torchs(*args, **kwargs)


def _copy_of(value: torch.Tensor) -> torch.Tensor:
    copy, axes = value.clone(), [*zip(value.shape, value.stride(), strict=True)]
    if is_known(value.numel() == 0) or all(
        map(is_known, map(operator.eq, copy.stride(), value.stride()))
    ):
        return copy
    # The graph counts on the strides, so the gaps between the elements are copied too.
    span = value.as_strided([1 + sum((size - 1) * stride for size, stride in axes)], [1])
    return span.clone().as_strided(value.shape, value.stride())


def _copy_and_call(torchs: Callable[..., Any], /, *args: Any, **arguments: Any) -> Any:
    """Turns a functional call into one that mutates. `args[1]` says what must be copied first.

    Inductor would copy a storage from its start, and miss the place of an input that starts later.
    """
    # A graph that was exported with views has offsets that count from the storage's start.
    has_offsets = any(name.endswith("_storage_offset") for name in arguments)
    if len(args) != 2 or not args[1] or not _signature_of(args[0]) or has_offsets:
        return torchs(*args, **arguments)
    written = arguments
    if _BASES in arguments:
        written = arguments[_BASES] = [*arguments[_BASES]]  # type: ignore[assignment]
    for place in args[1]:
        written[place] = _for_each(_copy_of, written[place])
    return torchs(args[0], (), **arguments)


def _read_before_writing(torchs: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Inductor computes `old = cache + 1` as late as it can, which may be after the write."""
    if args and (signature := _signature_of(args[0])):
        values = signature.bind(args[1:], kwargs)
        _for_each(compiler_internals.compute_readers_of, [values[at] for at in signature.mutated])
    return torchs(*args, **kwargs)


@functools.cache
def _prepare_for_mutation() -> None:
    compiler_internals.note_roots()
    compiler_internals.wrap_inductors_steps(
        _before_choosing_in_place, _copy_and_call, _read_before_writing
    )


def _refuse_enumerations(signature: Signature, values: list[Any]) -> None:
    """An older AOTInductor passes the number that its file has, which stands for another value."""
    for parameter, value in zip(signature.parameters, values, strict=True):
        if parameter.type.base in _ENUMERATIONS and value is not None:
            raise RuntimeError(
                f"AOTInductor of torch {torch.__version__} would give {signature.name} another "
                f"value for {parameter.name!r} than {value}; use torch 2.12 or later, or make that "
                "argument an int"
            )


def preparing(signature: Signature, fake: Callable[..., Any]) -> Callable[..., Any]:
    """A compiler runs an operator's fake before it looks for a graph in its caches or makes one."""

    @functools.wraps(fake)
    def prepare_and_call(*args: Any, **kwargs: Any) -> Any:
        if "torch._dynamo" in sys.modules:
            cache_key.publish()
            if signature.mutated:
                _prepare_for_mutation()
            if torch_release() < (2, 12) and compiler_internals.is_compiling_ahead_of_time():
                _refuse_enumerations(signature, signature.bind(args, kwargs))
        return fake(*args, **kwargs)

    return prepare_and_call
