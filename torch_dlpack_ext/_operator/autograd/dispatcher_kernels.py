"""The kernels that our custom_op puts before torch's own, where those are silently wrong."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from ..routes.spec import CUSTOM_OP_RULES
from ..schema.signature import Signature, tensors_in
from ..torch_internals import names
from .gradient import JVP_KEY, Recorder
from .transforms import any_has_tangent


class AutogradKernel:
    """Torch's drops tangents, the gradients of mutated arguments, and those in a list with None."""

    def __init__(self, overload: Any, signature: Signature, recorder: Recorder) -> None:
        self._overload, self._signature, self.recorder = overload, signature, recorder

    def call(self, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        internals, name = names(), self._signature.name

        def run(given: Iterable[Any] = args) -> Any:
            keys_after = keys & internals.keys_after_autograd
            return internals.redispatch(self._overload, keys_after, *given, **kwargs)

        tensors = tensors_in(*args, *kwargs.values())
        with internals.without_overrides():
            has_tangent = any_has_tangent(tensors)
            if has_tangent:
                self._check_tangents(args)
            needs_gradient = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
        if needs_gradient or has_tangent:
            if tensors_in(*kwargs.values()):
                raise RuntimeError(
                    f"{name} has out= arguments, so it has no gradient, but an argument requires "
                    "one; call it under torch.no_grad()"
                )
            # From torch 2.14 the kernel would get the very lists that setup_context does.
            copies = [each.copy() if type(each) is list else each for each in args]
            return self.recorder.record_run(lambda: run(copies), args, kwargs)
        with internals.below_autograd():
            # The next level of a transform may still need a gradient.
            if CUSTOM_OP_RULES.runs_without_grad_mode and not internals.is_transforming():
                return torch.no_grad()(run)()
            return run()

    def _check_tangents(self, args: tuple[Any, ...]) -> None:
        signature = self._signature
        written = tensors_in(*(args[at] for at in signature.mutated if at < len(args)))
        if signature.recorded or any_has_tangent(written):
            remedy = "define the operator with `outputs` and call its register_jvp"
        elif self.recorder.state.get(JVP_KEY) is None:
            remedy = "give it a formula with register_jvp"
        else:
            return
        raise NotImplementedError(
            f"{signature.name} got a tensor with a forward-mode tangent, which it would drop; "
            f"{remedy}, or pass detach()"
        )


class VersionKernel:
    """Before 2.13, torch's fails where a mutated argument is left at its default."""

    def __init__(self, overload: Any, signature: Signature) -> None:
        self._overload, self._signature = overload, signature

    def call(self, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        internals, values = names(), self._signature.bind(args, kwargs)
        for tensor in tensors_in(*(values[at] for at in self._signature.mutated)):
            torch.autograd.graph.increment_version(tensor)
        with internals.below_versions():
            keys_after = keys & internals.keys_after_versions
            return internals.redispatch(self._overload, keys_after, *args, **kwargs)
