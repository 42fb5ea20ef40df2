"""`op(x, out=buffer)`: the caller's buffers in the place of an operator's outputs.

The overload `.out` is a composite. In eager mode and under torch.compile it calls a helper operator
that mutates the buffers and returns nothing, because that is the form which torch can compile.
Whatever else watches a call knows only the default overload, so it gets that and a copy.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import compiler_internals, torch_internals
from ..autograd.transforms import any_has_tangent
from ..kernels.own_kernel import OwnKernel
from ..native import hidden_from_dynamo
from ..routes.attach import find_overload, has_overload
from ..routes.lane import FillsBuffers
from ..schema.buffers import check_buffers
from ..schema.overlap import storages_of
from ..schema.signature import MOST_PARAMETERS, Signature, tensors_in
from . import inductor
from .compiled_views import CompiledViews
from .kernel_set import KernelSet
from .level import Level


class OutOverload(FillsBuffers):
    def __init__(self, kernels: KernelSet) -> None:
        declaration = kernels.declaration
        self._declaration, self._kernels = declaration, kernels
        self._own = declaration.signature
        self._buffers = tuple(declaration.outputs.given)
        self._default = find_overload(self._own.name)
        self._into: Callable[..., None] = self.fill
        self._below_autograd: Any = torch.no_grad
        self.overload: Callable[..., Any] = self.call
        self.signatures: list[Signature] = []
        """Those of the operators that we have defined."""
        if kernels.level >= Level.OWN_KERNELS:
            self._register()

    def _register(self) -> None:
        """Without this, only the operator's object takes buffers, and only in eager mode."""
        if len(self._own.parameters) + len(self._buffers) > MOST_PARAMETERS:
            return
        namespace, _, name = self._own.name.partition("::")
        self._below_autograd = torch_internals.names().below_autograd
        helper = f"{namespace}::_{name.replace('.', '_')}_into"
        self._into = self._define(helper, self.fill, "CompositeExplicitAutograd")
        guard = hidden_from_dynamo(self._fill_without_gradient)
        torch_internals.register_with_keys(self._library, helper, "Autograd", guard)
        fake = inductor.preparing(self.signatures[0], self._fake)
        torch.library.register_fake(helper, fake, lib=self._library)
        schema = self._declaration.schema_with_buffers(returns_them=False)
        CompiledViews(self.signatures[0], schema, self._library)
        # Where the user has defined that overload, the object calls the helper itself.
        if not has_overload(out := f"{self._own.name}{'_' if '.' in name else '.'}out"):
            self.overload = self._define(out, self.call, "CompositeImplicitAutograd")

    @property
    def _library(self) -> Any:
        return torch_internals.library_of(self._kernels.definition)

    def _define(self, name: str, kernel: Callable[..., Any], key: str) -> Any:
        schema = self._declaration.schema_with_buffers(returns_them=kernel == self.call)
        self._library.define(name.partition("::")[2] + schema, tags=self._default.tags)
        self._library.impl(name.partition("::")[2], hidden_from_dynamo(kernel), key)
        defaults = {each.name: each.default for each in self._own.parameters if each.has_default}
        signature = Signature(name, torch.parse_schema(f"kernel{schema}"), defaults)
        signature.buffers, signature.check_buffers = self._buffers, self._check
        self.signatures.append(signature)
        return find_overload(name)

    def kernel_for(self, device_type: str) -> OwnKernel | None:
        return self._kernels.kernel_for(device_type)

    def _check(self, *values: Any) -> None:
        count = len(self._own.parameters)
        check_buffers(self._declaration, values[:count], values[count:])

    def _take_buffers(self, kwargs: dict[str, Any]) -> list[Any]:
        return [kwargs.pop(name, None) for name in self._buffers]

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        buffers = self._take_buffers(kwargs)
        if all(each is None for each in buffers):
            return self._default(*args, **kwargs)
        tensors = tensors_in(*args, *kwargs.values(), buffers)
        self._refuse_gradient(tensors)
        if self._is_watched(tensors) or any(
            it.is_conj() or it.is_neg() for it in tensors_in(buffers)
        ):
            return self._call_and_copy(args, kwargs, buffers)
        missing = [at for at, each in enumerate(buffers) if each is None]
        if missing:
            layouts = check_buffers(self._declaration, self._own.bind(args, kwargs), buffers)
            for at in missing:
                buffers[at] = layouts[at].allocate()
        self._into(*args, **kwargs, **dict(zip(self._buffers, buffers, strict=True)))
        # The kernel may have pointed an output that we have allocated at an argument's memory.
        if missing and set(storages_of([buffers[at] for at in missing])) & set(
            storages_of(tensors)
        ):
            self._kernels.first.refuse_alias()
        return self._own.as_result(buffers)

    def _is_watched(self, tensors: list[torch.Tensor]) -> bool:
        if not self.signatures:
            return False
        is_watched = torch_internals.is_watched() and not compiler_internals.is_being_compiled()
        return is_watched or any(map(torch_internals.has_overrides, tensors))

    def enter(self, /, *args: Any, **kwargs: Any) -> Any:
        """For the operator's object. A watcher then meets not even the overload `.out`."""
        is_watched = self._is_watched(tensors_in(*args, *kwargs.values()))
        return (self.call if is_watched else self.overload)(*args, **kwargs)

    def _call_and_copy(self, args: Any, kwargs: dict[str, Any], buffers: Sequence[Any]) -> Any:
        check_buffers(self._declaration, self._own.bind(args, kwargs), buffers)
        # As with torch's own out=, an autocast rule does not apply.
        with contextlib.ExitStack() as scopes:
            for device_type in self._kernels.autocast:
                scopes.enter_context(torch.autocast(device_type, enabled=False))
            results = self._own.as_tuple(self._default(*args, **kwargs))
        return self._own.as_result(
            [it if b is None else b.copy_(it) for b, it in zip(buffers, results, strict=True)]
        )

    def _refuse_gradient(self, tensors: list[torch.Tensor]) -> None:
        needs_gradient = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
        if needs_gradient or (self.signatures and any_has_tangent(tensors)):
            raise RuntimeError(
                f"{self._own.name}(): functions with {self._buffers[0]}=... arguments have no "
                "gradient, but one of the arguments requires grad or has a tangent; leave that "
                "keyword out, or call the operator under torch.no_grad()"
            )

    def _fill_without_gradient(self, keys: Any, /, *args: Any, **kwargs: Any) -> None:
        """For each level of a transform, and for a graph that calls the helper itself."""
        internals = torch_internals.names()
        with internals.without_overrides():
            self._refuse_gradient(tensors_in(*args, *kwargs.values()))
            values = self._own.bind(args, kwargs)
            written = [kwargs[name] for name in self._buffers]
            written += tensors_in(*(values[at] for at in self._own.mutated))
            # A transform's wrapper has a version of its own, which fill() does not reach.
            for tensor in filter(internals.is_wrapper, written):
                torch.autograd.graph.increment_version(tensor)
        with internals.below_autograd():
            internals.redispatch(self._into, keys & internals.keys_after_autograd, *args, **kwargs)

    def _fake(self, /, *args: Any, **kwargs: Any) -> None:
        buffers = self._take_buffers(kwargs)
        check_buffers(self._declaration, self._own.bind(args, kwargs), buffers)

    def fill(self, /, *args: Any, **kwargs: Any) -> None:
        buffers = self._take_buffers(kwargs)
        values = self._own.bind(args, kwargs)
        check_buffers(self._declaration, values, buffers)
        if (kernel := self.kernel_for(device_type := buffers[0].device.type)) is None:
            raise NotImplementedError(
                f"{self._own.name} has no kernel for {device_type}; add one with register_kernel"
            )
        for tensor in tensors_in(buffers, *(values[at] for at in self._own.mutated)):
            if not tensor.is_inference():
                torch.autograd.graph.increment_version(tensor)
        with self._below_autograd():
            kernel.run(args, kwargs, buffers)
