"""The kernels that our custom_op puts before torch's own, where those are silently wrong."""

import functools
from typing import Any, NoReturn

import torch

from ..compiler_internals import is_in_compiler
from ..native import native
from ..rules import CUSTOM_OP_RULES
from ..schema.signature import Signature, can_have_gradient, tensors_in
from ..torch_internals import names
from . import transforms
from .gradient import JVP_KEY, Recorder


class AutogradKernel:
    """Torch's drops tangents, the gradients of mutated arguments, and those in a list with None."""

    def __init__(self, overload: Any, signature: Signature, recorder: Recorder) -> None:
        self._overload, self._signature, self.recorder = overload, signature, recorder

    def call(self, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        internals, tensors = names(), tensors_in(*args, *kwargs.values())
        keys &= internals.keys_after_autograd
        with internals.without_overrides():
            is_setting_up = transforms.is_setting_up()
            has_tangent = not is_setting_up and transforms.any_has_tangent(tensors)
            if has_tangent:
                self._check_mutated(args, kwargs)
                # Without the library, we would not see the tangent when the graph runs.
                if not native() and is_in_compiler() and not internals.is_transforming():
                    self._refuse_tangent("build our library, leave torch.compile out")
            has_jvp = has_tangent and self.recorder.state.get(JVP_KEY) is not None
            needs_gradient = torch.is_grad_enabled() and True in [t.requires_grad for t in tensors]
        is_recorded = has_jvp or (needs_gradient and not is_setting_up)
        result = (self._record if is_recorded else self._pass_on)(keys, args, kwargs)
        if has_tangent and not has_jvp:
            with internals.without_overrides():
                if any(map(can_have_gradient, tensors_in(*self._signature.as_tuple(result)))):
                    self._refuse_tangent("give it a formula with register_jvp")
        return result

    def _pass_on(self, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        internals = names()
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

    def _check_mutated(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        signature, values = self._signature, self._signature.bind(args, kwargs)
        written = tensors_in(*(values[at] for at in signature.mutated))
        recorded = tensors_in(*(values[at] for at in signature.recorded))
        if any(map(can_have_gradient, recorded)) or transforms.any_has_tangent(written):
            self._refuse_tangent("define the operator with `outputs` and call its register_jvp")

    def _refuse_tangent(self, remedy: str) -> NoReturn:
        raise NotImplementedError(
            f"{self._signature.name} got a tensor with a forward-mode tangent, which it would "
            f"drop; {remedy}, or pass detach()"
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
