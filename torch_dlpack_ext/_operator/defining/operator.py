"""What custom_op returns: torch's own definition, with our kernels behind it."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from .. import torch_internals
from ..autograd.gradient import JVP_KEY, Recorder
from ..routes.attach import find_overload
from ..schema.convention import Convention
from ..torch_internals import BACKWARD_KEY, SETUP_KEY, Function
from . import cache_key, introspection, registry
from .kernel_set import KernelSet
from .level import Level
from .out_overload import OutOverload

if TYPE_CHECKING:
    from torch._library.custom_ops import CustomOpDef as _TorchDefinition

    from ..native_types import Route
else:
    _TorchDefinition = object  # definition.py adds the real one


def as_list(device_types: str | Iterable[str] | None) -> list[str | None]:
    is_one = device_types is None or isinstance(device_types, str)
    return [device_types] if is_one else [*device_types]  # type: ignore[list-item, misc]


class CustomOp(_TorchDefinition):
    """It shares its fields with torch's definition, which torch's kernels hold on to."""

    def __init__(self, kernels: KernelSet, defining_module: str, old: CustomOp | None) -> None:
        """`kernels` has torch's definition. `old` is the operator whose name this one takes."""
        self.__dict__ = vars(kernels.definition)
        self._kernels, self._declaration, self._level = kernels, kernels.declaration, kernels.level
        self._overload = find_overload(self._declaration.signature.name)
        self._buffers = tuple(self._declaration.outputs.given)
        self._note_origin(defining_module)
        vars(self).update(introspection.attributes_for(kernels.first.given, self._declaration))
        if old and min(old._level, self._level) >= Level.OWN_KERNELS:
            self.__dict__ = kernels.definition.__dict__ = old._make_way_for(vars(self))
        if self._level >= Level.OWN_KERNELS:
            self._recorder = Recorder(self._declaration.signature, vars(self))
        if self._buffers:
            self._out = OutOverload(kernels)
            self._out_overload = self._out.overload

    def _note_origin(self, defining_module: str, source: object = None) -> None:
        """A pickle imports that module. `source` is what load_operators() has got, if anything."""
        self._defining_module, self._source = defining_module, source

    def _make_way_for(self, fresh: dict[str, Any]) -> dict[str, Any]:
        """Torch keeps a replaced definition for ever, so all of one name share a single dict.

        That frees what this one held, and sends its later calls and traces to the new one.
        """
        for attachment in self._kernels.attachments:
            attachment.detach()
        self._recorder.keep_only_backward()
        torch_internals.forget(self)
        if self._buffers:
            vars(self._out).clear()  # torch keeps a deleted operator's Python kernels too
        shared = vars(self)
        shared.update(fresh)
        for stale in shared.keys() - fresh.keys():
            del shared[stale]
        return shared

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Dynamo traces this. Other callers get here only if no route has taken the call."""
        if not kwargs:
            return self._overload(*args)
        buffers = {name: kwargs.pop(name, None) for name in self._buffers}
        if any(each is not None for each in buffers.values()):
            call = self._out_overload if torch.compiler.is_dynamo_compiling() else self._out.enter
            return call(*args, **kwargs, **buffers)
        return self._overload(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        name = self._declaration.signature.name
        return registry._unpickle_operator, (name, self._defining_module)

    def __copy__(self) -> CustomOp:
        return self

    def __deepcopy__(self, memo: object) -> CustomOp:
        return self

    def _declare(self) -> None:
        def read() -> object:
            declared, fields = self._declaration, vars(self)
            outputs = tuple(declared.outputs.given.items())
            formulas = fields[BACKWARD_KEY], fields[SETUP_KEY], fields.get(JVP_KEY)
            operands = declared.shapes.inputs + declared.shapes.outputs if declared.shapes else ()
            texts = tuple((each.name, each.text) for each in operands)
            recorded = declared.signature.recorded
            rules = self._kernels.fake, formulas, tuple(self._kernels.autocast.items())
            return declared.schema, outputs, texts, recorded, rules

        if self._level >= Level.OWN_KERNELS:
            cache_key.declare(self._declaration.signature.name, read)

    def register_kernel(
        self, device_types: str | Iterable[str] | None, fn: Function | None = None, /
    ) -> Function:
        """As torch's. The kernel may be anything that custom_op takes, with the same arguments."""

        def register(function: Function) -> Function:
            self._kernels.register(as_list(device_types), self._kernels.make(function))
            return function

        return register if fn is None else register(fn)

    def register_fake(self, fn: Function, /) -> Function:
        """As torch's. Like a kernel, the fake gets the operator's defaults."""
        signature, shapes = self._declaration.signature, self._declaration.shapes
        convention = Convention.of(fn, signature, signature)

        @functools.wraps(fn)
        def fake(*args: Any, **kwargs: Any) -> Any:
            values = signature.bind(args, kwargs)
            if shapes:
                shapes.match(values)
            positional, keywords = convention.arrange(values, {}, len(args), kwargs)
            return fn(*positional, **keywords)

        super().register_fake(fake)
        self._kernels.fake = fn
        self._declare()
        return fn

    def register_autograd(
        self, backward: Function, /, *, setup_context: Function | None = None
    ) -> None:
        """As torch's, and also for an operator that mutates arguments, and under torch.func.

        After the gradients of the results, `backward` gets one for each mutated argument that is
        not in `non_differentiable`.
        """
        signature = self._declaration.signature
        is_in_place = signature.mutated and signature.mutated[-1] < signature.positional
        if is_in_place and not signature.returns_a_view and self._level >= Level.OWN_KERNELS:
            vars(self).update({BACKWARD_KEY: backward, SETUP_KEY: setup_context})
        else:
            super().register_autograd(backward, setup_context=setup_context)
        self._declare()

    def register_jvp(self, formula: Function, /) -> Function:
        """Add a formula for forward mode: torch.func's jvp, jacfwd and hessian, and dual tensors.

        `formula(ctx, *tangents)` is as autograd.Function.jvp. It gets a tangent for each positional
        argument, and returns one for each result. Its `ctx.saved_tensors` are those that the
        `setup_context` of register_autograd has given to `ctx.save_for_forward`.
        """
        signature = self._declaration.signature
        if not callable(formula):
            raise TypeError(f"register_jvp() got {formula!r}; give a function")
        if signature.recorded:
            name = signature.parameters[signature.recorded[0]].name
            raise RuntimeError(
                f"{signature.name} mutates {name!r}, which forward mode cannot follow; "
                "put that argument in `outputs` or in `non_differentiable`"
            )
        if self._level < Level.OWN_KERNELS:
            message = f"this torch will not use the jvp of {signature.name}; see status().operators"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        vars(self)[JVP_KEY] = formula
        self._declare()
        return formula

    def _set_route(self, takes_buffers: bool, route: Route | None, /) -> None:
        """The library's base class replaces this."""


class KernelSwitch:
    """For the versions of torch that have the method."""

    @contextlib.contextmanager
    def set_kernel_enabled(self: Any, device_type: str, enabled: bool = True) -> Iterator[None]:
        """As torch's."""
        try:
            with super().set_kernel_enabled(device_type, enabled):  # type: ignore[misc]
                self._kernels.renew()
                yield
        finally:
            self._kernels.renew()


class AutocastRules:
    """For the versions of torch that have the method."""

    def register_autocast(self: Any, device_type: str, cast_inputs: torch.dtype) -> Function:
        """As torch's. A mutated argument is not cast, since the write would go to the copy."""
        if not isinstance(device_type, str) or not torch.amp.is_autocast_available(device_type):
            raise ValueError(f"{device_type!r} has no autocast; give a name such as 'cuda'")
        signature, overload = self._declaration.signature, self._overload
        key = torch_internals.autocast_key(device_type)

        def cast(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [*map(cast, value)]
            is_cast = isinstance(value, torch.Tensor) and value.device.type == device_type
            is_cast = is_cast and value.is_floating_point() and value.dtype is not torch.float64
            return value.to(cast_inputs) if is_cast else value

        def kernel(_keys: Any, /, *args: Any, **kwargs: Any) -> Any:
            with torch_internals.names().set_excluded(key, True):
                given = [it if at in signature.mutated else cast(it) for at, it in enumerate(args)]
                return overload(*given, **kwargs)

        # As in torch, the first rule for a type of device stays.
        if device_type not in self._kernels.autocast:
            self._kernels.autocast[device_type] = cast_inputs
            library = torch_internals.library_of(self)
            torch_internals.register_with_keys(library, signature.name, key.name, kernel)
            self._declare()
        return kernel
