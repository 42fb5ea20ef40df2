"""The custom_op function."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, overload

import torch
from torch._library.infer_schema import infer_schema

from . import tvm, typed
from .definition import CustomOp, adopt, as_list
from .kernel import LazyKernel
from .schema import Like, Signature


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
    outputs: Mapping[str, Like] | None = None,
    **options: Any,
) -> CustomOp | Callable[[Callable[..., Any]], CustomOp]:
    """Make a kernel a torch operator, as torch.library.custom_op does, at a fraction of its cost.

    The arguments, and the methods of the result, are those of the running torch's function; other
    keywords, such as `tags`, go to it. `fn` may also be a tvm-ffi function or a LazyKernel, which
    need `schema`. A typed kernel of the C++ kit needs nothing, not even `mutates_args`.

    `outputs` names arguments that the kernel writes to, and says what each is like: the name of
    another argument, or a function of the operator's arguments that returns a shape, a pair of
    shape and dtype, or a tensor. The operator then allocates these, contiguous, and returns them.
    It does not take them as arguments, and needs no register_fake.
    """
    if not isinstance(outputs, Mapping | None):
        raise TypeError(f"`outputs` is {outputs!r}; give a dict such as {{'out': 'x'}}")
    allocated = dict(outputs or {})
    declared = mutates_args if isinstance(mutates_args, str | None) else tuple(mutates_args)
    devices = as_list(device_types)

    def define(function: Callable[..., Any]) -> CustomOp:
        if schema is None and typed.is_typed(function):
            return define_typed(function, typed.TypedKernel(function))
        if declared is None:
            raise TypeError(
                f"custom_op() of {name} needs mutates_args; "
                "name the arguments that the kernel writes to, or give ()"
            )
        return define_as(function, schema, declared)

    def define_typed(function: Callable[..., Any], kernel: typed.TypedKernel) -> CustomOp:
        if declared is not None and set(declared) != set(kernel.mutated):
            raise ValueError(
                f"mutates_args is {declared}, but the kernel of {name} mutates {kernel.mutated}; "
                "leave mutates_args out"
            )
        operator = define_as(function, kernel.schema, kernel.mutated)
        if kernel.has_fake and not allocated:
            operator.register_fake(kernel.fake)
        return operator

    def define_as(
        function: Callable[..., Any], schema: str | None, mutated: str | tuple[str, ...]
    ) -> CustomOp:
        if schema is None and (tvm.is_function(function) or isinstance(function, LazyKernel)):
            raise ValueError(
                f"the kernel of {name} has no Python signature; "
                'give schema=, such as "(Tensor(a!) out, Tensor x, float eps) -> ()"'
            )
        signature, own_schema, own_mutated = None, schema, mutated
        if allocated:
            kernel_schema = schema or infer_schema(function, mutates_args=mutated)
            signature = Signature(kernel_schema, allocated)
            own_schema = signature.with_outputs_returned()
            own_mutated = tuple(each.name for each in signature.parameters if each.mutated)
            if mutated != "unknown" and set(mutated) - set(allocated) != set(own_mutated):
                raise ValueError(
                    f"mutates_args is {mutated}, but beside the outputs the schema mutates "
                    f"{own_mutated}; make them agree"
                )
        definition = torch.library.custom_op(
            name,
            function if own_schema is None or inspect.isfunction(function) else _named(name),
            mutates_args=own_mutated,
            device_types=devices[0] if devices else [],
            schema=own_schema,
            **options,
        )
        signature = signature or Signature(definition._schema, {})
        return adopt(definition, signature, function, devices)

    return define if fn is None else define(fn)


def _named(name: str) -> Callable[..., None]:
    """Torch takes the name in its messages from the function, which it never calls here."""

    def kernel() -> None:
        pass

    kernel.__name__ = name.rpartition("::")[2]
    return kernel
