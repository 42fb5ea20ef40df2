"""Giving the arguments that an operator mutates their new history."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .. import torch_internals
from ..schema.signature import Signature, can_have_gradient, tensors_in
from ..torch_internals import names
from .lists import Lengths, flatten
from .no_formula import remedy_for_buffers

# A buffer that is written at each step keeps each step's graph, so that must end somewhere.
MOST_WRITES = 1000
# For a tensor with a history: how often operators without a formula have added to it.
_writes: Any = WeakIdKeyDictionary()
_NO_GRAD = "or call the operator under torch.no_grad()"


class Mutation:
    """One call's. Making it refuses the writes that autograd cannot follow."""

    def __init__(self, signature: Signature, values: Sequence[Any], has_formula: bool) -> None:
        self._signature, self._values, self._has_formula = signature, values, has_formula
        # For each recorded tensor, the one whose history the node becomes.
        self.targets: list[torch.Tensor | None] = []
        self.lengths: Lengths = ()
        self._watchers: list[list[Any]] = []  # each with the version that backward expects
        for at in signature.mutated:
            # Even a buffer without a gradient: a transform would miss a write to a captured one.
            if names().is_transforming() and tensors_in(values[at]):
                self._refuse(
                    at,
                    "and a torch.func transform cannot follow that write; let the operator "
                    "allocate it with `outputs`",
                )
            flat, length = flatten([values[at]], [signature.parameters[at].type.is_tensor_list])
            if at in signature.recorded:
                self.targets += [None if it is None else self._target_of(it, at) for it in flat]
                self.lengths += length
            elif any(it.requires_grad and not _is_leafs(it) for it in tensors_in(flat)):
                self._refuse(at, "which is non_differentiable but has a history; pass its detach()")

    def _refuse(self, at: int, problem: str) -> NoReturn:
        name = self._signature.parameters[at].name
        raise RuntimeError(f"{self._signature.name} would write to {name!r}, {problem}, {_NO_GRAD}")

    def _target_of(self, tensor: torch.Tensor, at: int) -> torch.Tensor | None:
        if tensor.requires_grad and _is_leafs(tensor):
            others = tensors_in(*self._values[:at], *self._values[at + 1 :])
            if self._has_formula or any(each.requires_grad for each in others):
                problem = "a leaf that requires grad or a view of one, in an in-place operation"
                self._refuse(at, f"{problem}; pass its clone()")
            return None  # as an optimiser's step
        base = torch_internals.base_of(tensor)
        if not torch_internals.can_get_history(tensor) and not base.requires_grad:
            if tensor.requires_grad:
                problem = (
                    "a view that an autograd.Function has returned, as tensor parallelism's do"
                )
                self._refuse(at, f"{problem}, which torch lets nobody write to; pass its clone()")
            if not self._has_formula:
                if can_have_gradient(tensor):
                    self._report_lost_gradient(tensor, at)
                return None
        if self._has_formula or torch_internals.is_traced(tensor):
            return tensor
        self._count_write(base, at)
        return base  # torch refuses to give some views a new history, but a forward must run

    def _count_write(self, base: torch.Tensor, at: int) -> None:
        if not base.requires_grad:
            _writes.pop(base, None)
        elif (count := _writes.get(base, 1)) < MOST_WRITES:
            _writes[base] = count + 1
        else:
            self._refuse(
                at,
                f"whose history has {MOST_WRITES:,} writes by operators without a formula, and "
                "keeps the graph of each; name it in custom_op's non_differentiable",
            )

    def _report_lost_gradient(self, tensor: torch.Tensor, at: int) -> None:
        if not tensor.is_inference():
            self._refuse(
                at,
                "a view from unbind(), chunk(), a loop over rows or no_grad(), to which torch "
                "cannot give a history; pass a plain slice such as buffer[i], name it in "
                "non_differentiable",
            )
        warnings.warn(
            f"{self._signature.name} writes to {self._signature.parameters[at].name!r}, an "
            "inference tensor, so no gradient flows through that write; pass a normal tensor, "
            f"name it in non_differentiable, {_NO_GRAD}",
            stacklevel=1,
        )

    def make_outputs(self, context: Any) -> list[Any]:
        """The node's outputs for the targets. The user's marks and saves move over to them."""
        saved = {id(each) for each in context.to_save or ()}
        outputs = [
            self._stand_in(context, it, id(it) in saved) if it is not None else None
            for it in self.targets
        ]
        output_of = {id(it): output for it, output in zip(self.targets, outputs, strict=True)}
        mutated = {
            id(it) for it in tensors_in(*(self._values[at] for at in self._signature.mutated))
        }
        if marked := context.non_differentiable:
            context.mark_non_differentiable(*(output_of.get(id(each), each) for each in marked))
        if marked := context.dirty_tensors:
            context.mark_dirty(*(each for each in marked if id(each) not in mutated))
        if saved:
            context.save_for_backward(*(output_of.get(id(each), each) for each in context.to_save))
        return outputs

    def _stand_in(self, context: Any, target: torch.Tensor, is_saved: bool) -> torch.Tensor:
        if not is_saved:
            return target.detach()
        if torch_internals.is_traced(target):
            return target.clone()
        # finish() bumps the target's version, so what is saved needs a counter of its own. The
        # target's is then watched through a tensor that shares it, but not the memory.
        watcher = target.detach()
        if type(watcher) is torch.Tensor:
            watcher.data = target.new_empty(0)
        self._watchers = vars(context).setdefault("_watchers", [])
        self._watchers.append([watcher, None])
        return target.data

    def finish(self, outputs: Sequence[Any]) -> None:
        """The memory is the same, so this copies nothing. It gives each tensor its new history by
        torch's own rules for views, which an autograd.Function with several outputs cannot.
        """
        for target, output in zip(self.targets, outputs, strict=True):
            if target is not None and (output.requires_grad or target.requires_grad):
                target.copy_(output)
        for entry in self._watchers:
            entry[1] = torch_internals.version_of(entry[0])


def _is_leafs(tensor: torch.Tensor) -> bool:
    """Whether a tensor that requires grad is a leaf, or a view of such a leaf."""
    base = torch_internals.base_of(tensor)
    if tensor.is_leaf or base.requires_grad:
        return tensor.is_leaf or base.is_leaf
    return not torch_internals.is_view_from_function(tensor)  # the leaf is itself a view


def with_checks(signature: Signature, backward: Callable[..., Any]) -> Callable[..., Any]:
    """For the engine to call in place of a mutating operator's `backward`."""

    def checked(context: Any, *gradients: Any) -> Any:
        fields = context.__dict__
        if "_has_run" in fields:
            try:
                torch_internals.check_not_freed(context)
            except RuntimeError as error:
                raise RuntimeError(
                    f"Trying to backward through the graph a second time: it reached a call of "
                    f"{signature.name} that an earlier backward has freed; pass that one "
                    f"retain_graph=True{remedy_for_buffers(signature)}"
                ) from error
        fields["_has_run"] = True
        for watcher, version in fields.get("_watchers", ()):
            if torch_internals.version_of(watcher) != version:
                raise RuntimeError(
                    f"an argument that {signature.name} has written and saved for backward has "
                    "since been modified by an inplace operation; give that operation a clone()"
                )
        return backward(context, *gradients)

    return checked
