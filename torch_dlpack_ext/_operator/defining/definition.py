"""What custom_op returns: torch's own definition, with our kernels behind it."""

from __future__ import annotations

import contextlib
import enum
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch

from _torch_dlpack_ext import settings

from .. import torch_internals
from ..autograd.dispatcher_kernels import AutogradKernel, VersionKernel
from ..autograd.gradient import Recorder, traceable_refusal
from ..kernels import checks
from ..kernels.own_kernel import OwnKernel
from ..native import hidden_from_dynamo, lock, native
from ..routes.attach import Attachment, find_overload
from ..routes.spec import CUSTOM_OP_RULES
from ..schema.convention import Convention
from ..schema.declaration import Declaration
from ..torch_internals import BACKWARD_KEY, SETUP_KEY, names
from . import cache_key

if TYPE_CHECKING:
    from torch._library.custom_ops import CustomOpDef as _TorchDefinition

    from _torch_dlpack_ext._native import Route
else:
    _TorchDefinition = object  # _class_for() adds the real one

Function = Callable[..., Any]
# Bound now, since a program may put our function in its place.
torch_custom_op: Function = torch.library.custom_op


class Level(enum.IntEnum):
    """How much of torch's inside an operator relies on."""

    PUBLIC = 0
    OWN_KERNELS = 1
    DIRECT = 2


_defined: dict[str, CustomOp] = {}


def as_list(device_types: str | Iterable[str] | None) -> list[str | None]:
    is_one = device_types is None or isinstance(device_types, str)
    return [device_types] if is_one else [*device_types]  # type: ignore[list-item, misc]


class CustomOp(torch_internals.DefinitionMixin, _TorchDefinition):
    """It shares its fields with torch's definition, which torch's kernels hold on to."""

    _attachment: Attachment | None

    def __init__(self, definition: Any, declaration: Declaration, level: Level) -> None:
        self.__dict__ = vars(definition)
        self._definition, self._declaration, self._level = definition, declaration, level
        self._overload = find_overload(declaration.signature.name)
        self._is_checked = settings.is_set("CHECK_OPS")
        self._kernels: dict[str | None, OwnKernel] = {}
        self._attachment, self._fake = None, None

    def _start(self, kernel: OwnKernel, device_types: list[str | None], source: str) -> None:
        name = self._declaration.signature.name
        self._first_kernel = kernel
        if self._level >= Level.OWN_KERNELS:
            if name in _defined:
                _defined[name]._give_way_to(self)
            _defined[name] = self
            self._add_own_kernels(source)
        self._register(device_types, kernel)
        # Torch's own fake for an operator without results would not check the shapes.
        if kernel.outputs or (self._declaration.shapes and not kernel.signature.results):
            self.register_fake(self._declaration.outputs.fake)
        if self._level >= Level.DIRECT:
            self._attachment = Attachment(self._overload, kernel.signature, self._set_route)

    def _give_way_to(self, successor: CustomOp) -> None:
        """Torch keeps a replaced definition for ever, so all of one name share a single dict.

        That frees what this one held, and sends its later calls and traces to the successor.
        """
        if self._attachment is not None:
            self._attachment.detach()
        self._recorder.keep_only_backward()
        shared, fresh = vars(self), vars(successor)
        shared.update(fresh)
        for stale in shared.keys() - fresh.keys():
            del shared[stale]
        successor.__dict__ = successor._definition.__dict__ = shared

    def _add_own_kernels(self, source: str) -> None:
        signature = self._declaration.signature
        names().definitions[signature.name] = self
        traceable_refusal()  # a backward from Inductor's disk cache may call it
        self._recorder = Recorder(signature, vars(self))
        kernels: dict[str, Any] = {
            "Autograd": AutogradKernel(self._overload, signature, self._recorder)
        }
        has_default = any(signature.parameters[at].has_default for at in signature.mutated)
        if has_default and CUSTOM_OP_RULES.hides_inner_writes and not signature.returns_a_view:
            kernels["ADInplaceOrView"] = VersionKernel(self._overload, signature)
        for key, kernel in kernels.items():
            torch_internals.register_over(self, key, hidden_from_dynamo(kernel.call))
        fake = torch_internals.fake_registration(signature.name)
        fake.source, fake.func = source, cache_key.noting_declarations(fake.func)
        self._declare()

    def _declare(self) -> None:
        def read() -> object:
            outputs = tuple(self._declaration.outputs.given.items())
            formula = vars(self)[BACKWARD_KEY], vars(self)[SETUP_KEY]
            texts = self._declaration.shapes.texts() if self._declaration.shapes else ()
            return self._declaration.schema, outputs, texts, self._fake, formula

        if self._level >= Level.OWN_KERNELS:
            cache_key.declare(self._declaration.signature.name, read)

    def __copy__(self) -> CustomOp:
        return self

    def __deepcopy__(self, memo: object) -> CustomOp:
        return self

    def register_kernel(
        self, device_types: str | Iterable[str] | None, fn: Function | None = None, /
    ) -> Function:
        """As torch's. The kernel may be anything that custom_op takes, with the same arguments."""

        def register(function: Function) -> Function:
            self._register(
                as_list(device_types), OwnKernel(function, self._declaration, self._renew)
            )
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
        self._fake = fn  # type: ignore[assignment]
        self._declare()
        return fn

    def register_autograd(
        self, backward: Function, /, *, setup_context: Function | None = None
    ) -> None:
        """As torch's, and also for an operator that mutates arguments.

        After the gradients of the results, `backward` then gets one for each mutated argument.
        """
        signature = self._declaration.signature
        is_in_place = signature.mutated and signature.mutated[-1] < signature.positional
        if is_in_place and not signature.returns_a_view and self._level >= Level.OWN_KERNELS:
            vars(self).update({BACKWARD_KEY: backward, SETUP_KEY: setup_context})
        else:
            super().register_autograd(backward, setup_context=setup_context)
        self._declare()

    def _register(self, device_types: list[str | None], kernel: OwnKernel) -> None:
        with lock:
            try:
                for device_type in device_types:
                    super().register_kernel(device_type, self._entry_for(kernel))
                    self._kernels[device_type] = kernel
            finally:
                self._renew()

    def _entry_for(self, kernel: OwnKernel) -> Function:
        if not self._is_checked:
            return kernel.call
        return checks.CheckedKernel(kernel, self._overload, lambda: self._fake is not None).call

    def _renew(self) -> None:
        """Brings torch's functions and our route into line with the kernels that are enabled."""
        if self._level < Level.OWN_KERNELS:
            return
        with lock:
            disabled = torch_internals.disabled_devices(self)
            for device_type, kernel in self._kernels.items():
                entry = self._entry_for(self._first_kernel if device_type in disabled else kernel)
                torch_internals.backend_functions(self)[device_type] = hidden_from_dynamo(entry)
            if self._attachment is not None:
                self._attachment.renew()

    def _set_route(self, route: Route | None, /) -> None:
        """The library's base class replaces this."""


class _KernelSwitch:
    """For the versions of torch that have the method."""

    @contextlib.contextmanager
    def set_kernel_enabled(self: Any, device_type: str, enabled: bool = True) -> Iterator[None]:
        """As torch's."""
        try:
            with super().set_kernel_enabled(device_type, enabled):  # type: ignore[misc]
                self._renew()
                yield
        finally:
            self._renew()


@functools.cache
def _class_for(torch_class: type, level: Level) -> type[CustomOp]:
    module = native() if level >= Level.DIRECT else None
    bases = [module.Operator] if module else []
    bases += [_KernelSwitch] if hasattr(torch_class, "set_kernel_enabled") else []
    return type("CustomOp", (*bases, CustomOp, torch_class), {"__module__": __name__})


def define(
    declaration: Declaration,
    function: Function,
    mutates_args: Iterable[str],
    device_types: list[str | None],
    options: Mapping[str, Any],
    level: Level,
    source: str,
) -> CustomOp:
    """`source` is the file and line that torch's messages give for the definition."""
    name, operator = declaration.signature.name, None

    def renew() -> None:
        if operator is not None:
            operator._renew()

    kernel = OwnKernel(function, declaration, renew)

    # Torch calls it where a device's kernel is disabled, and gives its name in messages.
    def first_kernel(*args: Any, **kwargs: Any) -> Any:
        return kernel.call(*args, **kwargs)

    first_kernel.__name__ = getattr(function, "__name__", name.rpartition("::")[2])
    with lock:
        definition = torch_custom_op(
            name,
            first_kernel,
            mutates_args=mutates_args,
            device_types=device_types[0] if device_types else [],
            schema=declaration.schema,
            **options,
        )
        torch_class: type = type(definition)
        operator = _class_for(torch_class, level)(definition, declaration, level)
        operator._start(kernel, device_types, source)
    return operator
