"""The backward of an operator that has no formula, which raises."""

import functools
from typing import Any, NoReturn

import torch

from .. import torch_internals
from ..schema.signature import Signature, tensors_in


def remedy_for_buffers(signature: Signature) -> str:
    """The end of a message. It is empty for an operator whose arguments get no history."""
    written = [signature.parameters[at].name for at in signature.recorded]
    if not written:
        return ""
    return (
        f". If {' or '.join(map(repr, written))} is a buffer that carries no gradient, such as a "
        "statistic or a cache, name it in custom_op's non_differentiable"
    )


def _message(signature: Signature) -> str:
    return (
        f"backward reached {signature.name}, but no autograd formula was registered for it; add "
        "one with register_autograd, or call the operator under torch.no_grad()"
        + remedy_for_buffers(signature)
    )


def refuse_backward(signature: Signature, *_: object) -> NoReturn:
    raise RuntimeError(_message(signature))


@functools.cache
def traceable_refusal() -> Any:
    """A compiler traces the backward along with the forward, which must not fail.

    A compiled backward also runs for results that the loss does not use. Their gradient is zero,
    and so is its image under any formula.
    """

    def refuse(gradients: list[torch.Tensor], message: str) -> torch.Tensor:
        if any(each.any() for each in gradients):
            raise RuntimeError(message)
        return gradients[0].new_zeros(())

    name = "_torch_dlpack_ext::refuse_gradient"
    tags = [getattr(torch.Tag, "cudagraph_unsafe", torch.Tag.pt2_compliant_tag)]
    torch.library.define(name, "(Tensor[] gradients, str message) -> Tensor", tags=tags)
    torch.library.impl(name, "default", refuse)
    torch.library.register_fake(name, lambda gradients, message: gradients[0].new_empty(()))
    return torch.ops._torch_dlpack_ext.refuse_gradient.default


def note_traced_inputs(context: Any, inputs: tuple[Any, ...]) -> None:
    context._traced_inputs = [
        (each.shape, each.dtype, each.device)
        if needs_grad and torch_internals.is_traced(each)
        else None
        for each, needs_grad in zip(inputs, context.needs_input_grad, strict=True)
    ]


def backward(signature: Signature, context: Any, gradients: Any) -> tuple[Any, ...]:
    inputs = context._traced_inputs
    if not any(inputs):
        refuse_backward(signature)
    zero = traceable_refusal()(tensors_in(gradients), _message(signature))
    return tuple(each and zero.to(each[2], each[1]).expand(each[0]) for each in inputs)
