"""What custom_op returns: torch's own definition, with our kernels behind it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch._library import custom_ops
from torch.autograd import forward_ad

from _torch_dlpack_ext import fingerprint, library, settings

from . import checks
from .kernel import Kernel
from .schema import Signature, tensors_in

_defined: dict[str, CustomOp] = {}
# Holds `result` while torch converts, or refuses, what a direct call has returned.
_replay = threading.local()


@dataclasses.dataclass(frozen=True)
class Route:
    """What the library needs for the direct route."""

    name: str
    overload: str
    signature: Signature
    cpu: Kernel | None
    cuda: Kernel | None
    replay: Callable[..., Any]
    hides_inner_writes: bool = fingerprint.torch_release() < (2, 13)


class CustomOp(custom_ops.CustomOpDef):
    """Without our library, every call takes the registered route."""

    def __init__(
        self,
        definition: custom_ops.CustomOpDef,
        signature: Signature,
        function: Callable[..., Any],
        device_types: list[str | None],
    ) -> None:
        # Torch's kernels hold on to `definition`, so the two objects share one state.
        self.__dict__ = vars(definition)
        custom_ops.OPDEFS[self._qualname] = self
        self._signature = signature
        self._is_checked = settings.is_set("CHECK_OPS")
        self._lock = threading.RLock()
        self._switches = 0
        self._is_overridden = False
        self._registered_call = self._opoverload._op
        self._kernels: dict[str | None, Kernel] = {}
        self._first_kernel = Kernel(function, signature, self._renew_route)
        if fingerprint.torch_release() >= (2, 5):  # before, torch refuses them itself
            self._refuse_tangents()
        self._register(device_types, self._first_kernel)
        if signature.outputs:
            self.register_fake(signature.fake)
        replaced, _defined[self._qualname] = _defined.get(self._qualname), self
        if replaced is not None:
            replaced._release_kernels()

    def _release_kernels(self) -> None:
        """The library's references keep this object from being collected."""
        self._set_route(None)
        self._kernels.clear()
        for name in ("_first_kernel", "_init_fn", "_abstract_fn", "_backward_fn"):
            setattr(self, name, None)

    def __copy__(self) -> CustomOp:
        return self

    def __deepcopy__(self, memo: object) -> CustomOp:
        return self

    def register_kernel(
        self,
        device_types: str | Iterable[str] | None,
        fn: Callable[..., Any] | None = None,
        /,
    ) -> Callable[..., Any]:
        """As torch's. The kernel may be anything that custom_op takes, with the same arguments."""

        def register(function: Callable[..., Any]) -> Callable[..., Any]:
            self._register(
                as_list(device_types), Kernel(function, self._signature, self._renew_route)
            )
            return function

        return register if fn is None else register(fn)

    if hasattr(custom_ops.CustomOpDef, "set_kernel_enabled"):

        @contextlib.contextmanager
        def set_kernel_enabled(self, device_type: str, enabled: bool = True) -> Iterator[None]:
            """As torch's. Calls take the registered route meanwhile."""
            self._count_switch(+1)
            try:
                with super().set_kernel_enabled(device_type, enabled):
                    yield
            finally:
                self._count_switch(-1)

    def _count_switch(self, change: int) -> None:
        with self._lock:
            self._switches += change
            self._enable_route(self._switches == 0 and not self._is_overridden)

    def _register(self, device_types: list[str | None], kernel: Kernel) -> None:
        with self._lock:
            self._is_overridden |= not self._is_route_current()
            self._enable_route(False)
            try:
                # One at a time: torch's closures would all see the last of a list.
                for device_type in device_types:
                    entry, earlier = self._entry_for(device_type), dict(self._kernels)
                    self._kernels[device_type] = kernel
                    if device_type not in self._backend_fns:
                        try:
                            super().register_kernel(device_type, entry)
                        except Exception:
                            self._kernels = earlier
                            raise
                    self._backend_fns[device_type] = entry
            finally:
                self._make_route()

    def _register_backend_select_dispatcher(self, device_arg_index: int) -> None:
        if not torch._C._dispatch_has_kernel_for_dispatch_key(self._qualname, "BackendSelect"):
            super()._register_backend_select_dispatcher(device_arg_index)

    def _renew_route(self) -> None:
        self._register([], self._first_kernel)

    def _entry_for(self, device_type: str | None) -> Callable[..., Any]:
        """What the dispatcher calls. Dynamo must not compile it."""
        disabled, signature = getattr(self, "_disabled_kernel", ()), self._signature

        def run(*args: Any, **kwargs: Any) -> Any:
            if _replay.__dict__:
                return _replay.__dict__.pop("result")
            kernel = self._first_kernel if device_type in disabled else self._kernels[device_type]
            if not self._is_checked:
                return signature.call(kernel.function, args, kwargs)
            return checks.call_checked(
                lambda: signature.call(kernel.function, args, kwargs),
                self._opoverload,
                signature,
                signature.bind(args, kwargs),
                has_fake=self._abstract_fn is not None,
            )

        hidden = torch._compile._disable_dynamo(run)
        return library.loaded.unless_frames_are_hooked(run, hidden) if library.loaded else hidden

    def _refuse_tangents(self) -> None:
        """Torch's kernel for autograd would drop them. It goes on through this method."""
        redispatch, name = self._opoverload.redispatch, self._qualname

        def checked(keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
            if forward_ad._current_level >= 0 and any(map(_has_tangent, tensors_in(*args))):
                raise NotImplementedError(
                    f"{name} got a tensor with a forward-mode tangent, which it would drop; "
                    "wrap it in a torch.autograd.Function that has a jvp, or pass detach()"
                )
            return redispatch(keyset, *args, **kwargs)

        vars(self._opoverload)["redispatch"] = checked

    def _make_route(self) -> None:
        def kernel_for(device_type: str) -> Kernel | None:
            if device_type in self._kernels:
                return self._kernels[device_type]
            taken = torch._C._dispatch_has_kernel_for_dispatch_key(
                self._qualname, device_type.upper()
            )
            return None if taken else self._kernels.get(None)

        if self._signature.allows_direct_route and not self._is_checked and not self._is_overridden:
            schema = self._opoverload._schema
            self._set_route(
                Route(
                    schema.name,
                    schema.overload_name,
                    self._signature,
                    kernel_for("cpu"),
                    kernel_for("cuda"),
                    self._replay_result,
                )
            )
            self._count_switch(0)

    def _replay_result(self, result: Any, /, *args: Any, **kwargs: Any) -> Any:
        _replay.result = result
        try:
            with torch._C._AutoDispatchBelowADInplaceOrView():
                return self._registered_call(*args, **kwargs)
        finally:
            _replay.__dict__.clear()

    # The library's base class replaces these.

    def _set_route(self, route: Route | None, /) -> None:
        pass

    def _enable_route(self, enabled: bool, /) -> None:
        pass

    def _is_route_current(self) -> bool:
        return True


def _has_tangent(tensor: torch.Tensor) -> bool:
    if tensor.layout is not torch.strided or tensor.is_inference():
        return False
    # The caller has excluded these keys, which reading a tangent needs.
    keys, exclude = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with exclude(keys.AutogradFunctionality, False), exclude(keys.ADInplaceOrView, False):
        return forward_ad.unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]


def as_list(device_types: str | Iterable[str] | None) -> list[str | None]:
    return (
        [device_types] if device_types is None or isinstance(device_types, str) else [*device_types]
    )


@functools.cache
def _native_class() -> type[CustomOp]:
    assert library.loaded is not None
    return type("CustomOp", (library.loaded.operator_type(), CustomOp), {"__module__": __name__})


def adopt(
    definition: custom_ops.CustomOpDef,
    signature: Signature,
    function: Callable[..., Any],
    device_types: list[str | None],
) -> CustomOp:
    # The package's first importer may have wanted only its headers.
    if library.has_put_off_build:
        library.install()
        library.warn_of_failure(stacklevel=2)
    if library.loaded is None:
        return CustomOp(definition, signature, function, device_types)
    operator: Any = _native_class()(definition, signature, function, device_types)
    # Inductor's code and exported programs call the OpOverload.
    operator._opoverload._op = operator._shortcut(operator._registered_call)
    return operator  # type: ignore[no-any-return]
