"""Recording a call in autograd's graph, for the registered route and the gradient route.

The node is torch's own for Python functions, under the name that torch's custom_op gives it. Its
outputs are the operator's results and then the mutated arguments, so the user's backward gets the
gradients of both.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from .. import torch_internals
from ..native import native
from ..schema.signature import Signature
from ..torch_internals import BACKWARD_KEY, SETUP_KEY, names
from . import mutation, no_formula, saved, transforms
from .lists import Lengths, flatten, regroup

JVP_KEY = "_jvp_fn"  # beside torch's two fields


@dataclasses.dataclass
class _Step:
    """One call, for as long as its forward runs."""

    run: Callable[[], Any]
    setup: Callable[..., Any] | None
    keep: Callable[..., torch.Tensor]
    values: list[Any]
    inputs: Lengths
    mutation: mutation.Mutation
    result: Any = None
    result_lengths: Lengths = ()


class Recorder:
    backward_key, setup_key = BACKWARD_KEY, SETUP_KEY

    def __init__(self, signature: Signature, state: dict[str, Any]) -> None:
        """`state` holds the user's functions, which may change at any time."""
        self.state, self._signature = state, signature
        self.check_saved = functools.partial(saved.check_saved, signature)
        self._input_lists = [each.type.is_tensor_list for each in signature.parameters]
        self._result_lists = [each.is_tensor_list for each in signature.results]
        # Compiled autograd takes a function for a backward, but not a bound method.
        self._general = self._function_class(
            forward=self._forward, backward=lambda *args: self._backward(*args), jvp=self._jvp
        )
        self._native, self._simple, self.apply = native(), None, None
        is_simple = not any((*self._input_lists, *self._result_lists, *signature.returned))
        if self._native is not None and is_simple and not signature.has_aliased_results:

            def backward(context: Any, *gradients: Any) -> Any:
                formula = self.state[BACKWARD_KEY] or no_formula.refuse_backward(signature)
                return formula(context, *gradients)

            self._simple = self._function_class(forward=self._native.forward, backward=backward)
            self.apply = torch_internals.apply_of(self._simple)
        self._connect_engine()

    def _connect_engine(self) -> None:
        """The engine then calls the formula of most operators with no Python in between."""
        signature, backwards = self._signature, {self._general: self._general.backward}
        if self._native is not None and self._simple is not None:
            refuse = functools.partial(no_formula.refuse_backward, signature)
            backwards[self._simple] = self._native.method_from_dict(
                self.state, BACKWARD_KEY, refuse
            )
        for function_class, backward in backwards.items():
            checked = mutation.with_checks(signature, backward) if signature.recorded else backward
            torch_internals.set_backward_of_nodes(function_class, checked)

    def _function_class(self, **methods: Callable[..., Any]) -> Any:
        namespace, _, name = self._signature.name.partition("::")
        name = name.replace(".", "_") if "." in name else f"{name}_default"
        members = torch_internals.settings_of_functions()
        members |= {key: staticmethod(method) for key, method in methods.items()}
        return type(f"GeneratedBackwardFor_{namespace}_{name}", (torch.autograd.Function,), members)

    def keep_only_backward(self) -> None:
        """For an operator that has been replaced, whose graphs may still be there."""
        self.state = {BACKWARD_KEY: self.state[BACKWARD_KEY], SETUP_KEY: None}
        self._connect_engine()

    def record(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """For a call on the gradient route that `apply` cannot take."""
        assert self._native is not None
        return self.record_run(self._native.recorded_kernel, args, kwargs)

    def record_run(
        self, run: Callable[[], Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        signature = self._signature
        values = signature.bind(args, kwargs)
        flat, inputs = flatten(args, self._input_lists)
        with names().without_overrides():
            written = mutation.Mutation(signature, values, self.state[BACKWARD_KEY] is not None)
        setup = self.state[SETUP_KEY] and transforms.with_history_outside(self.state[SETUP_KEY])
        run, keep = transforms.for_the_next_level(run), transforms.for_the_next_level(saved.alias)
        step = _Step(run, setup, keep, values, inputs, written)
        outputs = transforms.apply_at_this_level(self._general, *flat, step)
        first_written = len(outputs) - len(written.targets)
        with names().without_overrides():
            written.finish(outputs[first_written:])
        if signature.returned:
            return step.result
        return signature.as_result(regroup(outputs[:first_written], step.result_lengths))

    def _forward(self, context: Any, *inputs: Any) -> tuple[Any, ...]:
        step, signature = inputs[-1], self._signature
        with names().below_autograd():
            step.result = step.run()
            if step.setup:
                args, kwargs = signature.split(step.values)
                keywords = {"keyword_only_inputs": kwargs} if kwargs else {}
                step.setup(ctx=context, inputs=args, output=step.result, **keywords)
        if signature.mutated or (step.setup and names().is_transforming()):
            self.check_saved(context, step.values, step.result, step.keep)
        results = () if signature.returned else signature.as_tuple(step.result)
        flat, step.result_lengths = flatten(results, self._result_lists)
        context._lengths = step.inputs, step.result_lengths + step.mutation.lengths
        with names().without_overrides():
            if self.state[BACKWARD_KEY] is None:
                no_formula.note_traced_inputs(context, inputs)
            return *flat, *(step.mutation.make_outputs(context) if signature.mutated else ())

    def _backward(self, context: Any, *gradients: Any) -> tuple[Any, ...]:
        formula, (inputs, outputs) = self.state[BACKWARD_KEY], context._lengths
        if formula is None:
            return no_formula.backward(self._signature, context, gradients)
        needs = regroup(context.needs_input_grad, inputs)
        with torch_internals.showing_needs(context, needs):
            result = formula(context, *regroup(gradients, outputs))
        return *self._spread(result, inputs, "backward"), None

    def _jvp(self, context: Any, *tangents: Any) -> tuple[Any, ...]:
        inputs, outputs = context._lengths
        if self.state.get(JVP_KEY) is None:  # the caller refuses any result that would need one
            return (None,) * sum(1 if each is None else each for each in outputs)
        defaulted = [None] * (self._signature.positional - len(inputs))
        given = [*regroup(tangents, inputs), *defaulted]
        result = transforms.run_jvp(self.state[JVP_KEY], context, given)
        flat = self._spread(() if result is None and not outputs else result, outputs, "jvp")
        if self._signature.returns_a_view:
            return tuple(flat)
        # A later write to a result also goes to its tangent, and a formula may return its
        # argument, a saved tensor or one tensor twice.
        with names().set_forward_mode(names().is_transforming()):
            return tuple(it.clone() if isinstance(it, torch.Tensor) else it for it in flat)

    def _spread(self, result: Any, lengths: Lengths, formula: str) -> list[Any]:
        """A formula's result as one value for each tensor, also those in lists."""
        returned = result if isinstance(result, tuple) else (result,)
        flat: list[Any] = []
        for value, length in zip(returned, lengths, strict=False):
            if length is None:
                # Torch takes an empty list of numbers for one of tensors, and wants one back.
                flat.append(None if isinstance(value, list) and not value else value)
            elif value is None:
                flat += [None] * length
            elif isinstance(value, list | tuple) and len(value) == length:
                flat += value
            else:
                self._refuse_result(formula, f"no list of {length} gradients for a list of tensors")
        # A backward may also have a None for each argument that was left at its default.
        if len(returned) < len(lengths) or any(it is not None for it in returned[len(lengths) :]):
            self._refuse_result(formula, f"{len(returned)} gradients in place of {len(lengths)}")
        return flat

    def _refuse_result(self, formula: str, what: str) -> NoReturn:
        each = "positional argument" if formula == "backward" else "result"
        raise RuntimeError(
            f"the {formula} of {self._signature.name} returned {what}; "
            f"return one for each {each}, and None where it has none"
        )
