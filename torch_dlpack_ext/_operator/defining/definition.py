"""The steps that define an operator, from torch's own definition to our routes."""

import functools
from collections.abc import Iterable, Mapping
from types import FrameType
from typing import Any

import torch

from .. import torch_internals
from ..autograd.dispatcher_kernels import AutogradKernel, VersionKernel
from ..autograd.no_formula import traceable_refusal
from ..native import hidden_from_dynamo, lock, native
from ..routes.attach import Attachment, find_overload
from ..rules import CUSTOM_OP_RULES
from ..schema.declaration import Declaration
from ..schema.signature import Signature
from ..torch_internals import Function, names
from . import inductor, registry
from .compiled_views import CompiledViews
from .kernel_set import KernelSet
from .level import Level
from .operator import AutocastRules, CustomOp, KernelSwitch

# Bound now, since a program may put our function in its place.
torch_custom_op: Function = torch.library.custom_op


@functools.cache
def _class_for(torch_class: type, level: Level) -> type[CustomOp]:
    module = native() if level >= Level.DIRECT else None
    bases = [module.Operator] if module else []
    bases += [KernelSwitch] if hasattr(torch_class, "set_kernel_enabled") else []
    has_autocast = hasattr(torch_class, "register_autocast") and level >= Level.OWN_KERNELS
    bases += [AutocastRules] if has_autocast else []
    return type("CustomOp", (*bases, CustomOp, torch_class), {"__module__": CustomOp.__module__})


def _add_own_kernels(operator: CustomOp, caller: FrameType) -> None:
    signature, overload = operator._declaration.signature, operator._overload
    names().definitions[signature.name] = operator
    traceable_refusal()  # a backward from Inductor's disk cache may call it
    kernels: dict[str, Any] = {"Autograd": AutogradKernel(overload, signature, operator._recorder)}
    has_default = any(signature.parameters[at].has_default for at in signature.mutated)
    if has_default and CUSTOM_OP_RULES.hides_inner_writes and not signature.returns_a_view:
        kernels["ADInplaceOrView"] = VersionKernel(overload, signature)
    for key, kernel in kernels.items():
        torch_internals.register_over(operator, key, hidden_from_dynamo(kernel.call))
    if signature.mutated:
        CompiledViews(signature, operator._declaration.schema, torch_internals.library_of(operator))
    fake = torch_internals.fake_registration(signature.name)
    fake.source = f"{caller.f_code.co_filename}:{caller.f_lineno}"
    fake.func = inductor.preparing(signature, fake.func)
    operator._declare()


def _attach(operator: CustomOp, signature: Signature) -> Attachment:
    def ignore(_: object) -> None:
        """The object never calls the helper of the overload `.out`."""

    on_change = functools.partial(operator._set_route, bool(signature.buffers))
    is_helper = signature.buffers and not signature.results
    return Attachment(find_overload(signature.name), signature, ignore if is_helper else on_change)


def define(
    declaration: Declaration,
    function: Function,
    mutates_args: Iterable[str],
    device_types: list[str | None],
    options: Mapping[str, Any],
    level: Level,
    caller: FrameType,
) -> CustomOp:
    """`caller` is the user's code, which torch's messages and a pickle name."""
    name, kernels = declaration.signature.name, KernelSet(function, declaration, level)

    # Torch calls it where a device's kernel is disabled, and gives its name in messages.
    def first_kernel(*args: Any, **kwargs: Any) -> Any:
        return kernels.first.call(*args, **kwargs)

    first_kernel.__name__ = getattr(function, "__name__", name.rpartition("::")[2])
    with lock:
        kernels.definition = torch_custom_op(
            name,
            first_kernel,
            mutates_args=mutates_args,
            device_types=device_types[0] if device_types else [],
            schema=declaration.schema,
            **options,
        )
        torch_class: type = type(kernels.definition)
        old, module = registry.defined.get(name), registry.defining_module(caller)
        operator = _class_for(torch_class, level)(kernels, module, old)
        if level >= Level.OWN_KERNELS:
            _add_own_kernels(operator, caller)
        registry.defined[name] = operator
        kernels.register(device_types, kernels.first)
        # Torch's own fake for an operator without results would not check the shapes.
        if operator._buffers or (declaration.shapes and not declaration.signature.results):
            operator.register_fake(declaration.outputs.fake)
        others = operator._out.signatures if operator._buffers else []
        if level >= Level.DIRECT:
            kernels.attachments += [
                _attach(operator, it) for it in (declaration.signature, *others)
            ]
    return operator
