"""What the setup_context of a mutating operator may save."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from .. import torch_internals
from ..schema.overlap import share_a_byte, storages_of
from ..schema.signature import Signature, can_have_gradient, tensors_in
from ..torch_internals import names
from .lists import map_kept
from .transforms import apply_at_this_level


class SavedWithoutHistory(torch.autograd.Function):
    """Ties a saved tensor to the operator's inputs, so that a second derivative must come here."""

    @staticmethod
    def forward(context: Any, name: str, keep: Any, saved: torch.Tensor, *_: Any) -> Any:
        context.operator_name = name
        return keep(saved=saved)

    @staticmethod
    def backward(context: Any, *_: Any) -> NoReturn:
        raise RuntimeError(
            f"a second derivative of {context.operator_name} would be wrong, because its "
            "setup_context saved a tensor that is no argument or result, and so has no history; "
            "save only those, and for the new values of a mutated y call ctx.mark_dirty(y) and "
            "ctx.save_for_backward(y)"
        )


def _refuse_overwritten(signature: Signature, context: Any, values: Sequence[Any]) -> None:
    marked = {id(each) for each in context.dirty_tensors or ()}
    attributes: list[Any] = []
    map_kept(attributes.append, vars(context))

    def unmarked(*kept: Any) -> list[torch.Tensor]:
        return [each for each in tensors_in(*kept) if id(each) not in marked]

    # Backward refuses all that shares the argument's version counter, even beside the argument.
    storages = set(storages_of(unmarked(context.to_save)))
    for at in signature.mutated:
        kept = unmarked(context.saved_for_forward, attributes if at in signature.recorded else None)
        if storages.intersection(storages_of(values[at])) or any(
            share_a_byte(written, each) for written in tensors_in(values[at]) for each in kept
        ):
            name = signature.parameters[at].name
            raise RuntimeError(
                f"setup_context of {signature.name} saved {name!r}, which the kernel has "
                "overwritten, so even a clone() there holds the new values; if backward needs "
                f"those, call ctx.mark_dirty({name}) and save that very tensor, and otherwise have "
                "the kernel return what backward needs"
            )


def alias(saved: torch.Tensor) -> torch.Tensor:
    return saved.view_as(saved) if names().is_transforming() else saved.detach()


def check_saved(
    signature: Signature, context: Any, values: Sequence[Any], result: Any, keep: Any = alias
) -> None:
    """Runs inside the node's forward, after setup_context. `keep` serves the outer transforms."""

    def tied(each: Any) -> Any:
        is_foreign = isinstance(each, torch.Tensor) and id(each) not in known
        if not is_foreign or torch_internals.is_traced(each):
            return each
        if not (inputs and can_have_gradient(each)):
            return each
        with torch.enable_grad():
            return apply_at_this_level(SavedWithoutHistory, signature.name, keep, each, *inputs)

    with names().without_overrides():
        _refuse_overwritten(signature, context, values)
        arguments = tensors_in(*values)
        inputs = [each for each in arguments if each.requires_grad]
        known = {id(each) for each in (*arguments, *tensors_in(*signature.as_tuple(result)))}
        if context.to_save:
            context.save_for_backward(*map(tied, context.to_save))
        vars(context).update({name: map_kept(tied, value) for name, value in vars(context).items()})
