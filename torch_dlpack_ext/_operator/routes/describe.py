"""Reads an operator's rules and kernels from what the dispatcher has registered for it.

Our own operators and other people's are read alike, so an override of either is followed.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

from .. import torch_internals, torch_kernels
from ..autograd.dispatcher_kernels import AutogradKernel, VersionKernel
from ..autograd.gradient import Recorder
from ..kernels.kernel import Aliases, Kernel
from ..rules import BUFFER_RULES, CUSTOM_OP_RULES, Rules
from ..schema.signature import Signature
from ..torch_internals import TORCHS_NAMESPACES, names
from .lane import Assumption, FillsBuffers, Lane

# A Python kernel and whether it takes the dispatch keys; None for an entry that passes the call
# on; False for anything else.
Entry = tuple[Callable[..., Any], bool] | Literal[False] | None


def _owner_of(function: object) -> object:
    return getattr(function, "__self__", None)


def _unwrapped(function: Callable[..., Any]) -> Callable[..., Any]:
    """No call is direct while Dynamo watches, so a wrapper that hides from it is not needed."""
    cell = torch_kernels.function_cell(function)
    return function if cell is None else cell.cell_contents


class Spec:
    """The library calls lane() for each device type while it makes a route."""

    def __init__(
        self, overload: Any, signature: Signature | None, renew: Callable[[], None]
    ) -> None:
        """Without a signature, the operator is someone else's."""
        schema = torch_internals.schema_of(overload)
        self.name, self.overload_name = schema.name, schema.overload_name
        # Torch gives setup_context each default as the schema holds it, a dtype as a number.
        defaults = {each.name: each.default_value for each in schema.arguments}
        self.signature = signature or Signature(overload.name(), schema, defaults)
        self.renew, self._is_foreign = renew, signature is None
        self.takes_numbers_as_tensors = torch_internals.takes_numbers_as_tensors(self.name)
        self.lanes: dict[str, Lane] = {}
        self.python_kernels: dict[str, Callable[..., Any]] = {}
        self._recorder: Recorder | None = None

    def lane(self, device_type: str, entries: tuple[Entry, Entry, Entry, Entry]) -> Lane:
        backend, select, versions, autograd = entries
        self.python_kernels.pop(device_type, None)
        is_torchs = self.name.partition("::")[0] in TORCHS_NAMESPACES
        if self._is_foreign and (is_torchs or not backend):
            self.lanes[device_type] = Lane(Rules(), None, is_boxed=True)
            return self.lanes[device_type]
        rules, recorder = self._read_autograd(autograd, backend, device_type)
        rules = dataclasses.replace(rules, **self._read_versions(versions))
        lane = Lane(rules, None, recorder=recorder)
        self.python_kernels |= {device_type: backend[0]} if backend else {}
        if not backend:
            lane = dataclasses.replace(lane, obstacle="it has no Python kernel")
        elif backend[1] or select is not None:
            lane = dataclasses.replace(lane, obstacle="one of its kernels works with dispatch keys")
        elif isinstance(owner := _owner_of(backend[0]), FillsBuffers):
            own = owner.kernel_for(device_type)
            usable = own if own and not own.obstacle and not versions else None
            lane = Lane(BUFFER_RULES, usable, None if usable else "it has no kernel of ours")
        else:
            kernel, assumptions = self._read_backend(backend[0])
            if rules.runs_without_grad_mode and kernel.aliases is Aliases.ALLOWED:
                # Every call then runs in an autograd.Function, which returns an input as a view.
                rules = dataclasses.replace(rules, knows_autograd=False)
            usable = None if kernel.obstacle else kernel
            lane = Lane(rules, usable, kernel.obstacle, recorder, assumptions)
        self.lanes[device_type] = lane
        return lane

    def _read_backend(self, function: Callable[..., Any]) -> tuple[Kernel, tuple[Assumption, ...]]:
        signature, found = self.signature, torch_kernels.definition_behind(function)
        # Torch's own kernel checks a result that must be an argument.
        if found is None or signature.has_aliased_results:
            return Kernel(_unwrapped(function), signature, Aliases.ALLOWED), ()
        definition, device_type = found
        functions = torch_internals.backend_functions(definition)
        current = functions[device_type]
        if isinstance(own := _owner_of(current), Kernel):
            return own, ()  # its operator renews the route after each change
        disabled = torch_internals.disabled_devices(definition)
        assumptions = (
            Assumption(functions, device_type, current),
            Assumption(disabled, device_type, device_type in disabled),
        )
        chosen = current if device_type in disabled else _unwrapped(current)
        return Kernel(chosen, signature, Aliases.NO_COMMON_STORAGE), assumptions

    def _read_versions(self, entry: Entry) -> dict[str, bool]:
        if entry is None:
            return {}
        function: Any = entry[0] if entry else None
        is_known = isinstance(_owner_of(function), VersionKernel) or (
            torch_kernels.is_version_kernel(function) and not self.signature.returns_a_view
        )
        if not is_known:
            return {"knows_versions": False}
        fields = ("bumps_versions", "bumps_inference_tensors", "hides_inner_writes")
        return {name: getattr(CUSTOM_OP_RULES, name) for name in fields}

    def _read_autograd(
        self, entry: Entry, backend: Entry, device_type: str
    ) -> tuple[Rules, Recorder | None]:
        if entry is None or (entry and entry == backend):
            return Rules(passes_gradients_through=True), None
        if entry is False:
            keys = ("Autograd", f"Autograd{device_type.upper()}", "CompositeImplicitAutograd")
            is_torchs_fallback = not any(names().has_kernel(self.signature.name, k) for k in keys)
            return Rules(knows_autograd=is_torchs_fallback), None
        rules = Rules(
            runs_below_autograd=CUSTOM_OP_RULES.runs_below_autograd,
            runs_without_grad_mode=CUSTOM_OP_RULES.runs_without_grad_mode,
        )
        if isinstance(own := _owner_of(entry[0]), AutogradKernel):
            has_out = any(p.is_keyword_only and p.is_mutated for p in self.signature.parameters)
            return rules, None if has_out else own.recorder
        state = torch_kernels.formula_behind(entry[0])
        if state is None:
            return Rules(knows_autograd=False), None
        return rules, self._recorder_like_torchs(state)

    def _recorder_like_torchs(self, state: dict[str, Any]) -> Recorder | None:
        """None where ours would differ from torch's: it does not drop gradients as that does."""
        signature = self.signature
        types = [*(each.type for each in signature.parameters), *signature.results]
        has_gaps = any(kind.is_tensor_list and kind.may_be_none for kind in types)
        if signature.mutated or signature.has_aliased_results or has_gaps:
            return None
        if self._recorder is None or self._recorder.state is not state:
            self._recorder = Recorder(signature, state)
        return self._recorder
