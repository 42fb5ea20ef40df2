"""Recording a call in autograd's graph, for the registered route and the gradient route.

The node is torch's own for Python functions, under the name that torch's custom_op gives it. Its
outputs are the operator's results and then the mutated arguments, so the user's backward gets the
gradients of both.
"""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import torch

from .. import torch_internals
from ..native import native
from ..schema.signature import Signature, tensors_in
from ..torch_internals import BACKWARD_KEY, SETUP_KEY, names

# For each value: the length of a list of tensors, or None for anything else.
Lengths = tuple[int | None, ...]


def _flatten(values: Iterable[Any], are_lists: Iterable[bool]) -> tuple[list[Any], Lengths]:
    flat: list[Any] = []
    lengths = []
    for value, is_list in zip(values, are_lists, strict=False):
        lengths.append(len(value) if is_list and value is not None else None)
        flat += [value] if lengths[-1] is None else value
    return flat, tuple(lengths)


def _regroup(flat: Sequence[Any], lengths: Lengths) -> tuple[Any, ...]:
    values, start = [], 0
    for length in lengths:
        values.append(flat[start] if length is None else [*flat[start : start + length]])
        start += 1 if length is None else length
    return tuple(values)


def _refuse_backward(name: str, *_: object) -> NoReturn:
    raise RuntimeError(
        f"backward reached {name}, but no autograd formula was registered for it; "
        "add one with register_autograd, or call the operator under torch.no_grad()"
    )


@functools.cache
def traceable_refusal() -> Any:
    """A compiler traces the backward along with the forward, which must not fail.

    A compiled backward also runs for results that the loss does not use. Their gradient is zero,
    and so is its image under any formula.
    """

    def refuse(gradients: list[torch.Tensor], name: str) -> torch.Tensor:
        if any(each.any() for each in gradients):
            _refuse_backward(name)
        return gradients[0].new_zeros(())

    name = "_torch_dlpack_ext::refuse_gradient"
    tags = [getattr(torch.Tag, "cudagraph_unsafe", torch.Tag.pt2_compliant_tag)]
    torch.library.define(name, "(Tensor[] gradients, str name) -> Tensor", tags=tags)
    torch.library.impl(name, "default", refuse)
    torch.library.register_fake(name, lambda gradients, name: gradients[0].new_empty(()))
    return torch.ops._torch_dlpack_ext.refuse_gradient.default


def _aliases_as_outputs(context: Any, targets: list[Any]) -> list[Any]:
    """They stand in for the mutated tensors, so the user's marks on those must move to them."""
    aliases = [None if each is None else each.detach() for each in targets]
    alias_of = dict(zip(map(id, targets), aliases, strict=True))
    if marked := context.non_differentiable:
        context.mark_non_differentiable(*(alias_of.get(id(each), each) for each in marked))
    if marked := context.dirty_tensors:
        context.mark_dirty(*(each for each in marked if id(each) not in alias_of))
    return aliases


def _storages_of(*values: Any) -> list[Any]:
    return [each.untyped_storage() for each in tensors_in(*values) if each.layout == torch.strided]


@dataclasses.dataclass
class _Step:
    """One call, for as long as its forward runs."""

    run: Callable[[], Any]
    values: list[Any]
    inputs: Lengths
    targets: list[torch.Tensor | None]
    """For each mutated tensor, the one whose history the node becomes."""
    target_lengths: Lengths
    result: Any = None
    result_lengths: Lengths = ()


class Recorder:
    backward_key, setup_key = BACKWARD_KEY, SETUP_KEY

    def __init__(self, signature: Signature, state: dict[str, Any]) -> None:
        """`state` holds the user's two functions, which may change at any time."""
        self.state, self._signature = state, signature
        self._input_lists = [each.type.is_tensor_list for each in signature.parameters]
        self._result_lists = [each.is_tensor_list for each in signature.results]
        # Compiled autograd takes a function for a backward, but not a bound method.
        self._general = self._function_class(self._forward, lambda *args: self._backward(*args))
        self._native, self._simple, self.apply = native(), None, None
        is_simple = not any((*self._input_lists, *self._result_lists, *signature.returned))
        if self._native is not None and is_simple and not signature.has_aliased_results:

            def backward(context: Any, *gradients: Any) -> Any:
                formula = self.state[BACKWARD_KEY] or _refuse_backward(signature.name)
                return formula(context, *gradients)

            self._simple = self._function_class(self._native.forward, backward)
            self._shorten_backward()
            # The method that Function has in Python only serves torch.func's transforms.
            self.apply = vars(names().function_base)["apply"].__get__(None, self._simple)

    def _shorten_backward(self) -> None:
        """The engine then calls the formula with no Python in between."""
        if self._native is not None and self._simple is not None:
            refuse = functools.partial(_refuse_backward, self._signature.name)
            method = self._native.method_from_dict(self.state, BACKWARD_KEY, refuse)
            torch_internals.set_backward_of_nodes(self._simple, method)

    def _function_class(self, forward: Callable[..., Any], backward: Callable[..., Any]) -> Any:
        namespace, _, name = self._signature.name.partition("::")
        name = name.replace(".", "_") if "." in name else f"{name}_default"
        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        members = torch_internals.settings_of_functions() | methods
        return type(f"GeneratedBackwardFor_{namespace}_{name}", (torch.autograd.Function,), members)

    def keep_only_backward(self) -> None:
        """For an operator that has been replaced, whose graphs may still be there."""
        self.state = {BACKWARD_KEY: self.state[BACKWARD_KEY], SETUP_KEY: None}
        self._shorten_backward()

    def refuse_overwritten(self, parameter: str) -> NoReturn:
        raise RuntimeError(
            f"setup_context of {self._signature.name} saved {parameter!r}, which the kernel has "
            "overwritten; save its clone() if backward needs the new values, or have the kernel "
            "return what backward needs"
        )

    def record(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """For a call on the gradient route that `apply` cannot take."""
        assert self._native is not None
        return self.record_run(self._native.recorded_kernel, args, kwargs)

    def record_run(
        self, run: Callable[[], Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        signature = self._signature
        values = signature.bind(args, kwargs)
        flat, inputs = _flatten(args, self._input_lists)
        step = _Step(run, values, inputs, *self._find_targets(values))
        outputs = self._general.apply(*flat, step)
        first_alias = len(outputs) - len(step.targets)
        # The memory is the same, so this copies nothing. It gives the tensor its new history by
        # torch's own rules for views, which an autograd.Function with several outputs cannot.
        with names().without_overrides():
            for target, alias in zip(step.targets, outputs[first_alias:], strict=True):
                if target is not None and (alias.requires_grad or target.requires_grad):
                    target.copy_(alias)
        if signature.returned:
            return step.result
        return signature.as_result(_regroup(outputs[:first_alias], step.result_lengths))

    def _find_targets(self, values: list[Any]) -> tuple[list[Any], Lengths]:
        has_formula = self.state[BACKWARD_KEY] is not None

        def target_of(tensor: torch.Tensor, at: int) -> torch.Tensor | None:
            base = torch_internals.base_of(tensor)
            if not (tensor.requires_grad and (tensor.is_leaf or base.is_leaf)):
                if has_formula:
                    return tensor
                if not base.requires_grad and not torch_internals.can_get_history(tensor):
                    self._warn_of_lost_gradient(at)
                    return None
                # Torch refuses to give some views a new history, but a forward must run.
                return tensor if torch_internals.is_traced(tensor) else base
            others = tensors_in(*values[:at], *values[at + 1 :])
            if has_formula or any(each.requires_grad for each in others):
                raise RuntimeError(
                    f"{self._signature.name} would write to {self._signature.parameters[at].name!r}"
                    ", a leaf that requires grad or a view of one, in an in-place operation; "
                    "pass its clone(), or call the operator under torch.no_grad()"
                )
            return None  # as an optimiser's step

        targets: list[Any] = []
        lengths: Lengths = ()
        with names().without_overrides():
            for at in self._signature.mutated:
                flat, length = _flatten([values[at]], [self._input_lists[at]])
                targets += [None if each is None else target_of(each, at) for each in flat]
                lengths += length
        return targets, lengths

    def _warn_of_lost_gradient(self, at: int) -> None:
        warnings.warn(
            f"{self._signature.name} writes to {self._signature.parameters[at].name!r}, to which "
            "torch cannot give a history, so no gradient flows through that write; pass a tensor "
            "or a plain slice of one, or call the operator under torch.no_grad()",
            stacklevel=1,
        )

    def _forward(self, context: Any, *inputs: Any) -> tuple[Any, ...]:
        step, signature = inputs[-1], self._signature
        with names().below_autograd():
            step.result = step.run()
            if setup := self.state[SETUP_KEY]:
                args, kwargs = signature.split(step.values)
                keywords = {"keyword_only_inputs": kwargs} if kwargs else {}
                setup(ctx=context, inputs=args, output=step.result, **keywords)
        results = () if signature.returned else signature.as_tuple(step.result)
        flat, step.result_lengths = _flatten(results, self._result_lists)
        context._lengths = step.inputs, step.result_lengths + step.target_lengths
        with names().without_overrides():
            self._check_saved(context, step.values)
            if self.state[BACKWARD_KEY] is None:
                context._traced_inputs = [
                    (each.shape, each.dtype, each.device)
                    if needs_grad and torch_internals.is_traced(each)
                    else None
                    for each, needs_grad in zip(inputs, context.needs_input_grad, strict=True)
                ]
            return *flat, *_aliases_as_outputs(context, step.targets)

    def _check_saved(self, context: Any, values: list[Any]) -> None:
        saved = _storages_of(context.to_save) if self._signature.mutated else []
        storages = {id(each): each for each in saved}
        for at in self._signature.mutated if storages else ():
            if any(id(each) in storages for each in _storages_of(values[at])):
                self.refuse_overwritten(self._signature.parameters[at].name)

    def _backward(self, context: Any, *gradients: Any) -> tuple[Any, ...]:
        formula, (inputs, outputs) = self.state[BACKWARD_KEY], context._lengths
        if formula is None:
            return self._backward_without_formula(context._traced_inputs, gradients)
        needs = _regroup(context.needs_input_grad, inputs)
        with torch_internals.showing_needs(context, needs):
            result = formula(context, *_regroup(gradients, outputs))
        returned = result if isinstance(result, tuple) else (result,)
        flat: list[Any] = []
        for gradient, length in zip(returned, inputs, strict=False):
            if length is None:
                # Torch takes an empty list of numbers for one of tensors, and wants one back.
                flat.append(None if isinstance(gradient, list) and not gradient else gradient)
            elif gradient is None:
                flat += [None] * length
            elif isinstance(gradient, list | tuple) and len(gradient) == length:
                flat += gradient
            else:
                self._refuse_gradients(f"no list of {length} gradients for a list of tensors")
        # The formula may also have a None for each argument that was left at its default.
        if len(returned) < len(inputs) or any(g is not None for g in returned[len(inputs) :]):
            self._refuse_gradients(f"{len(returned)} gradients for {len(inputs)} arguments")
        return *flat, None

    def _refuse_gradients(self, what: str) -> NoReturn:
        raise RuntimeError(
            f"the backward of {self._signature.name} returned {what}; "
            "return one for each positional argument, and None where it has none"
        )

    def _backward_without_formula(self, inputs: list[Any], gradients: Any) -> tuple[Any, ...]:
        if not any(inputs):
            _refuse_backward(self._signature.name)
        zero = traceable_refusal()(tensors_in(gradients), self._signature.name)
        return tuple(each and zero.to(each[2], each[1]).expand(each[0]) for each in inputs)
