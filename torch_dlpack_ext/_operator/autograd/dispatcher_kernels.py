"""The kernels that our custom_op puts before torch's own, where those are silently wrong."""

from __future__ import annotations

import functools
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
        internals, tensors = names(), tensors_in(*args, *kwargs.values())
        keys &= internals.keys_after_autograd
        with internals.without_overrides():
            is_recorded = any_has_tangent(tensors)
            if is_recorded:
                self._check_tangents(args)
            elif torch.is_grad_enabled():
                is_recorded = True in [each.requires_grad for each in tensors]
        if is_recorded:
            return self._record(keys, args, kwargs)
        with internals.below_autograd():
            # The next level of a transform may still need a gradient.
            if CUSTOM_OP_RULES.runs_without_grad_mode and not internals.is_transforming():
                with torch.no_grad():
                    return internals.redispatch(self._overload, keys, *args, **kwargs)
            return internals.redispatch(self._overload, keys, *args, **kwargs)

    def _record(self, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if tensors_in(*kwargs.values()):
            raise RuntimeError(
                f"{self._signature.name} has out= arguments, so it has no gradient, but an "
                "argument requires one; call it under torch.no_grad()"
            )
        # From torch 2.14 the kernel would get the very lists that setup_context does.
        copies = [each.copy() if type(each) is list else each for each in args]
        run = functools.partial(names().redispatch, self._overload, keys, *copies, **kwargs)
        return self.recorder.record_run(run, args, kwargs)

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
