"""What the setup_context of a mutating operator may save."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from .. import torch_internals
from ..schema.signature import Signature, tensors_in
from ..torch_internals import names
from .transforms import apply_at_this_level


class SavedWithoutHistory(torch.autograd.Function):
    """Ties a saved tensor to the operator's inputs, so that a second derivative must come here."""

    @staticmethod
    def forward(context: Any, name: str, saved: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
        context.operator_name = name
        return saved.detach()

    @staticmethod
    def backward(context: Any, *_: Any) -> NoReturn:
        raise RuntimeError(
            f"a second derivative of {context.operator_name} would be wrong, because its "
            "setup_context saved a tensor that is no argument or result, and so has no history; "
            "to save the new values of y, call ctx.mark_dirty(y) and ctx.save_for_backward(y)"
        )


def _storages_of(*values: Any) -> list[Any]:
    dense = (each for each in tensors_in(*values) if each.layout == torch.strided)
    return [torch_internals.innermost(each).untyped_storage() for each in dense]


def _refuse_overwritten(signature: Signature, context: Any, values: Sequence[Any]) -> None:
    marked = {id(each) for each in context.dirty_tensors or ()}
    saved = _storages_of([each for each in context.to_save or () if id(each) not in marked])
    storages = {id(each) for each in saved}
    for at in signature.mutated if storages else ():
        if any(id(each) in storages for each in _storages_of(values[at])):
            name = signature.parameters[at].name
            raise RuntimeError(
                f"setup_context of {signature.name} saved {name!r}, which the kernel has "
                f"overwritten; if backward needs the new values, call ctx.mark_dirty({name}) and "
                "save that very tensor, and otherwise have the kernel return what backward needs"
            )


def _map_kept(function: Callable[[Any], Any], value: Any) -> Any:
    """Looks inside plain containers, and makes a new one only where an item changes."""
    if type(value) not in (list, tuple, dict):
        return function(value)
    old = [*value.values()] if type(value) is dict else value
    new = [_map_kept(function, item) for item in old]
    if all(left is right for left, right in zip(old, new, strict=True)):
        return value
    return type(value)(zip(value, new, strict=True) if type(value) is dict else new)


def check_saved(signature: Signature, context: Any, values: Sequence[Any], result: Any) -> None:
    """Runs inside the node's forward, after setup_context."""

    def tied(each: Any) -> Any:
        is_foreign = isinstance(each, torch.Tensor) and id(each) not in known
        if not is_foreign or torch_internals.is_traced(each):
            return each
        if not (each.is_floating_point() or each.is_complex()):
            return each
        with torch.enable_grad():
            return apply_at_this_level(SavedWithoutHistory, signature.name, each, *inputs)

    with names().without_overrides():
        _refuse_overwritten(signature, context, values)
        arguments = tensors_in(*values)
        inputs = [each for each in arguments if each.requires_grad]
        known = {id(each) for each in (*arguments, *tensors_in(*signature.as_tuple(result)))}
        if context.to_save:
            context.save_for_backward(*map(tied, context.to_save))
        vars(context).update(
            {name: _map_kept(tied, value) for name, value in vars(context).items()}
        )
