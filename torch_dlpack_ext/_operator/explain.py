"""Which route a call would take, in words."""

from __future__ import annotations

import dataclasses
from typing import Any, Literal

import torch

from . import self_test, torch_internals
from .kernels.own_kernel import OwnKernel
from .native import native
from .routes import attach
from .routes.attach import Attachment
from .schema.signature import tensors_in
from .torch_internals import names

RouteName = Literal["direct", "gradient", "boxed", "registered"]

# By the reason in csrc/operator/route/decide.h.
_REASONS = {
    "unbound": "the arguments do not fit the schema, so torch will raise; fix the call",
    "later overload": "the arguments do not fit the packet's first overload, so torch picks one; "
    "call the overload by its name",
    "included keys": "a dispatch mode, a torch.func transform or a tracer is active; "
    "call the operator outside of it",
    "excluded backend": "the thread has excluded the backend's dispatch key; leave that guard",
    "function mode": "a TorchFunctionMode is active; call the operator outside of it",
    "redispatch": "it is called through redispatch_function; call it plainly",
    "Dynamo": "torch.compile is watching this frame; avoid the graph break, or call the operator "
    "from a function under torch.compiler.disable",
    "depth": "it is nested deep inside other operators' kernels; nest fewer",
    "value": "{argument} is {value}, which only the dispatcher can convert or refuse; "
    "pass a plain value of the schema's type",
    "subclass": "{argument} is {value}, with a __torch_function__; pass a plain tensor, or set "
    "that to torch._C._disabled_torch_function_impl as nn.Parameter does",
    "tensor keys": "{argument} is {value}, not a plain dense CPU or CUDA tensor; pass one that is",
    "one device": "{argument} is on another device than the tensors before it; move them to one",
    "no tensors": "it has no tensor argument, so the dispatcher picks the kernel; pass a tensor",
    "autocast": "autocast is on, and the operator has a rule for it; cast the arguments yourself, "
    "and call it outside of autocast",
    "own autograd": "it has an autograd kernel of its own; call it under torch.inference_mode()",
    "own versions": "it returns a view, or has an ADInplaceOrView kernel of its own; "
    "return a new tensor instead",
    "observer of results": "an observer, such as an execution trace, records results; turn it off",
    "tangent": "{argument} has a forward-mode tangent, which only the registered route follows",
    "gradient": "{argument} requires grad, and only torch's own rules can record this operator; "
    "call it under torch.no_grad()",
}


@dataclasses.dataclass(frozen=True)
class Explanation:
    """The route that one call of an operator would take."""

    route: RouteName
    """"direct", "gradient", "boxed" or "registered"."""
    reason: str
    """The argument or the state that decides, and what would make the call faster."""

    def __str__(self) -> str:
        return f"{self.route} route: {self.reason}"


def _spell(value: object) -> str:
    tensors = [] if isinstance(value, torch.Tensor) else tensors_in(value)
    if tensors:
        return f"a list with {' and '.join(sorted(set(map(_spell, tensors))))}"
    kind = f"a {type(value).__name__}"
    if not isinstance(value, torch.Tensor):
        return kind
    with names().without_overrides():
        facts = {
            f"on {value.device.type}": value.device.type not in ("cpu", "cuda"),
            f"with the layout {value.layout}": value.layout is not torch.strided,
            "with the conjugate bit": value.is_conj(),
            "with the negative bit": value.is_neg(),
        }
    return " ".join([kind, *(fact for fact, holds in facts.items() if holds)])


def _detour(attachment: Attachment, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """A remark for a call that skips the dispatcher, but whose kernel goes through Python."""
    with names().without_overrides():
        on_gpu = any(tensor.is_cuda for tensor in tensors_in(*args, *kwargs.values()))
        kernel = attachment.spec.lanes["cuda" if on_gpu else "cpu"].kernel
        if not isinstance(kernel, OwnKernel):
            return ""
        try:
            variant = kernel.variant_for(kernel.signature.bind(args, kwargs))
        except (TypeError, ValueError) as error:
            return f", but the call will be refused: {error}"
    if variant is None:
        return ", and the kernel has not been loaded yet"
    detour = variant.detour()
    return f", but the kernel is called through Python: {detour}" if detour else ""


def decide(
    attachments: list[Attachment], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Attachment, RouteName, str | None, int]:
    """The overload that takes the call, and the library's Decision."""
    for attachment in attachments:
        route, reason, at = attachment.route.decide(*args, **kwargs)
        if reason == "stale":
            attachment.renew()
            route, reason, at = attachment.route.decide(*args, **kwargs)
        if reason != "unbound":
            break
    is_boxed = route == "boxed" or not attachment.spec.python_kernels
    if is_boxed and reason != "unbound" and attachment is not attachments[0]:
        return attachment, "registered", "later overload", -1
    return attachment, route, reason, at


def describe_decision(
    decision: tuple[Attachment, RouteName, str | None, int],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Explanation:
    attachment, route, reason, at = decision
    signature = attachment.spec.signature
    if route == "boxed":
        return Explanation(route, "we convert the arguments, and the dispatcher runs the kernel")
    if reason is None:
        return Explanation(
            route, f"nothing needs the dispatcher{_detour(attachment, args, kwargs)}"
        )
    if reason in attachment.spec.lanes:
        obstacle = attachment.spec.lanes[reason].obstacle
        return Explanation(route, f"on {reason}, {obstacle}; only the dispatcher can call that")
    if reason == "stale":
        return Explanation(route, "the operator has been deleted; define it again")
    argument = f"the argument {signature.parameters[at].name!r}" if at >= 0 else ""
    if route == "gradient":
        cause = f"{argument} requires grad; torch.no_grad() is faster, if none is needed"
        return Explanation(route, cause + _detour(attachment, args, kwargs))
    value = _spell(signature.bind(args, kwargs)[at]) if at >= 0 else ""
    return Explanation(route, _REASONS[reason].format(argument=argument, value=value))


def explain(op: Any, /, *args: Any, **kwargs: Any) -> Explanation:
    """Say which route `op(*args, **kwargs)` would take here and now, without running its kernel.

    `op` is what custom_op returned, ours or torch's, or `torch.ops.ns.name` or one of its
    overloads.
    """
    is_definition = hasattr(type(op), "register_fake")
    if not is_definition and not hasattr(type(op), "op"):
        raise TypeError(
            f"explain() got {op!r}; give an operator, such as torch.ops.my.op, and its arguments"
        )
    module = native()
    if (problem := self_test.verdict().problem) or module is None:
        return Explanation("registered", f"{problem}; see torch_dlpack_ext.status()")
    operator = torch_internals.overload_of(op) if is_definition else op
    if isinstance(op, module.Operator) and kwargs.keys() & vars(op)["_buffers"]:
        operator = operator.overloadpacket
    attach.meet_newcomer(operator)
    attachments = attach.leading_attachments(operator)
    if not attachments:
        namespace = str(operator).partition(".")[0]
        return Explanation(
            "registered",
            "it has no faster route; define it with torch_dlpack_ext.custom_op, or call "
            f"torch_dlpack_ext.accelerate({namespace!r})",
        )
    if not isinstance(op, module.Operator) and not module.takes_calls(type(operator)):
        return Explanation(
            "registered",
            f"{type(operator).__name__}.__call__ is not torch's usual one; call the operator's "
            "object, or remove that patch",
        )
    return describe_decision(decide(attachments, args, kwargs), args, kwargs)
