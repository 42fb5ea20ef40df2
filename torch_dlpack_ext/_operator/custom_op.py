"""The custom_op function."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FrameType
from typing import Any, overload

import torch

from . import self_test
from .defining import definition
from .defining.operator import CustomOp, as_list
from .kernels import compilers, tvm, typed
from .kernels.lazy import LazyKernel
from .schema import declaration
from .schema.outputs import Like


@overload
def custom_op(
    name: str,
    fn: None = None,
    /,
    *,
    mutates_args: str | Iterable[str] | None = None,
    device_types: str | Sequence[str] | None = None,
    schema: str | None = None,
    outputs: Mapping[str, Like] | None = None,
    shapes: Mapping[str, str] | None = None,
    non_differentiable: str | Iterable[str] | None = None,
    **options: Any,
) -> Callable[[Callable[..., Any]], CustomOp]: ...


@overload
def custom_op(
    name: str,
    fn: Callable[..., Any],
    /,
    *,
    mutates_args: str | Iterable[str] | None = None,
    device_types: str | Sequence[str] | None = None,
    schema: str | None = None,
    outputs: Mapping[str, Like] | None = None,
    shapes: Mapping[str, str] | None = None,
    non_differentiable: str | Iterable[str] | None = None,
    **options: Any,
) -> CustomOp: ...


def custom_op(
    name: str,
    fn: Callable[..., Any] | None = None,
    /,
    *,
    mutates_args: str | Iterable[str] | None = None,
    device_types: str | Sequence[str] | None = None,
    schema: str | None = None,
    outputs: Mapping[str, str | torch.dtype | Callable[..., Any]] | None = None,
    shapes: Mapping[str, str] | None = None,
    non_differentiable: str | Iterable[str] | None = None,
    **options: Any,
) -> CustomOp | Callable[[Callable[..., Any]], CustomOp]:
    """Make a kernel a torch operator, as torch.library.custom_op does, at a fraction of its cost.

    The arguments are those of the running torch's function; other keywords, such as `tags`, go to
    it. The result, a CustomOp, has the methods of torch's, and can be pickled. `fn` may also be a
    tvm-ffi or CuTe DSL function or a LazyKernel, which need `schema`. With a `schema`, or for a
    typed kernel of the C++ kit, `mutates_args` may be left out.

    `outputs` names arguments that the kernel writes to, and says what each is like: the name of
    another argument, or a function of the operator's arguments that returns a shape, a pair of
    shape and dtype, or a tensor. The operator then allocates these, contiguous, and returns them.
    It needs no register_fake. A caller may pass its own buffers by their names, as `out=buffer`.

    `shapes` gives tensors' shapes, as in `{"x": "*rows 2*d", "out": "*rows d"}`. Each call's inputs
    are checked against it. An output that stands there gets that shape, and its entry in `outputs`
    gives the dtype: that of a tensor argument, the value of a dtype argument, or a fixed one.

    `non_differentiable` names mutated arguments that carry no gradient, such as a running maximum,
    a cache or a workspace. Autograd gives them no history.
    """
    if not isinstance(outputs, Mapping | None):
        raise TypeError(f"`outputs` is {outputs!r}; give a dict such as {{'out': 'x'}}")
    if not isinstance(shapes, Mapping | None):
        raise TypeError(f"`shapes` is {shapes!r}; give a dict such as {{'x': '*rows d'}}")
    allocated = dict(outputs or {})
    declared = mutates_args if isinstance(mutates_args, str | None) else tuple(mutates_args)
    buffers = (
        [non_differentiable]
        if isinstance(non_differentiable, str)
        else [*(non_differentiable or ())]
    )
    devices = as_list(device_types)

    def define(function: Callable[..., Any], depth: int = 1) -> CustomOp:
        source = sys._getframe(depth)
        if schema is None and typed.is_typed(function):
            return define_typed(function, typed.TypedKernel(typed.declaration_of(function)), source)
        if declared is None and schema is None:
            raise TypeError(
                f"custom_op() of {name} needs mutates_args; "
                "name the arguments that the kernel writes to, or give ()"
            )
        return define_as(function, schema, declared, source)

    def define_typed(
        function: Callable[..., Any], kernel: typed.TypedKernel, source: FrameType
    ) -> CustomOp:
        if declared is not None and set(declared) != set(kernel.mutated):
            raise ValueError(
                f"mutates_args is {declared}, but the kernel of {name} mutates {kernel.mutated}; "
                "leave mutates_args out"
            )
        operator = define_as(function, kernel.schema, kernel.mutated, source)
        if allocated:
            operator.register_fake(operator._declaration.outputs.fake_around(kernel.fake))
        elif kernel.has_fake:
            operator.register_fake(kernel.fake)
        return operator

    def define_as(
        function: Callable[..., Any],
        text: str | None,
        mutated: str | tuple[str, ...] | None,
        source: FrameType,
    ) -> CustomOp:
        is_inferred, defaults = text is None, {}  # type: ignore[var-annotated]
        if text is None:
            recipe = compilers.recipe_for(function)
            if tvm.is_function(function) or isinstance(function, LazyKernel) or recipe:
                raise ValueError(
                    f"the kernel of {name} has no Python signature; "
                    'give schema=, such as "(Tensor(a!) out, Tensor x, float eps) -> ()"'
                    + (f"; {recipe}" if recipe else "")
                )
            text, defaults = declaration.infer(function, mutated, options.get("tags"))
        found = declaration.Declaration.read(name, text, defaults, allocated, shapes, buffers)
        own = tuple(each.name for each in found.signature.parameters if each.is_mutated)
        mutated = own if mutated is None else mutated
        if allocated and mutated != "unknown" and set(mutated) - set(allocated) != set(own):
            raise ValueError(
                f"mutates_args is {mutated}, but beside the outputs the schema mutates {own}; "
                "make them agree"
            )
        mutated = own if is_inferred or allocated else mutated
        level = self_test.verdict().level
        return definition.define(found, function, mutated, devices, options, level, source)

    return define if fn is None else define(fn, depth=2)
