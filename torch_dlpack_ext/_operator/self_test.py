"""Once, at the first definition: how much of this torch's inside can be relied on.

Each kind of operator is called on our routes and through the dispatcher. Where the two differ,
torch has changed a rule, and all calls take the registered route.
"""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from _torch_dlpack_ext import known_code, library

from . import compiler_internals, torch_internals, torch_kernels
from .defining import definition
from .defining.level import Level
from .defining.operator import CustomOp
from .native import lock, native, required_native, unseen
from .routes import idle
from .routes.attach import Attachment, find_overload
from .schema.declaration import Declaration
from .torch_internals import OUR_NAMESPACE, names

_MUTATING = "(Tensor(a!) out, Tensor x, int mode=0) -> Tensor"
_FUNCTIONAL = "(Tensor out, Tensor x, int mode=0) -> Tensor"
_RETURNS_ITS_INPUT = 1
_UPGRADE = "upgrade torch_dlpack_ext"


@dataclasses.dataclass(frozen=True)
class Verdict:
    level: Level
    problem: str | None = None
    """Why the level is not the highest."""


class _DisagreementError(Exception):
    pass


class _Probe:
    def __init__(self) -> None:
        self.seen: list[object] = []

    def kernel(self, out: torch.Tensor, x: torch.Tensor, mode: int = -1) -> torch.Tensor:
        is_recorded = (torch.ones(1, requires_grad=True) * 2).requires_grad
        self.seen += [mode, is_recorded, torch.is_grad_enabled()]
        out.add_(1)
        return x if mode == _RETURNS_ITS_INPUT else x * 2

    def observe(self, call: Callable[..., Any], state: Any, needs_grad: bool, mode: int) -> object:
        self.seen, out, x = [], torch.zeros(1), torch.ones(1, requires_grad=needs_grad)
        try:
            with state():
                result = call(out, x, mode)
            self.seen += [result.tolist(), type(result.grad_fn).__name__]
        except RuntimeError:
            self.seen.append("raised")
        return self.seen, torch_internals.version_of(out)

    def compare(self, attachment: Attachment, has_formula: bool) -> None:
        overload = attachment.overload
        registered = functools.partial(names().overload_type.__call__, overload)
        try:
            route = attachment.route.decide(torch.zeros(1), torch.zeros(1))[0]
            if route != "direct" and not torch_kernels.changed_functions:
                raise _DisagreementError(f"the kernels of {overload} are not those that we know")
            for case in (
                (contextlib.nullcontext, False, 0),
                (contextlib.nullcontext, False, _RETURNS_ITS_INPUT),
                (torch.inference_mode, False, 2),
                (contextlib.nullcontext if has_formula else torch.no_grad, True, 0),
            ):
                ours, torchs = self.observe(overload, *case), self.observe(registered, *case)
                if ours != torchs:
                    raise _DisagreementError(f"{overload} gave {ours} for torch's {torchs}")
        finally:
            attachment.detach()


def _define_ours(name: str, schema: str, probe: _Probe, level: Level) -> CustomOp:
    declaration = Declaration.read(f"{OUR_NAMESPACE}::{name}", schema, {}, {})
    mutated = ["out"] if schema is _MUTATING else []
    return definition.define(declaration, probe.kernel, mutated, [None], {}, level, sys._getframe())


def _test_own_kernels() -> None:
    operator = _define_ours("own_kernels", _FUNCTIONAL, _Probe(), Level.OWN_KERNELS)
    operator.register_autograd(print, setup_context=repr)
    fields = vars(operator)
    if (fields[torch_internals.BACKWARD_KEY], fields[torch_internals.SETUP_KEY]) != (print, repr):
        raise _DisagreementError("register_autograd keeps its functions elsewhere")
    if torch_internals.overload_of(operator) is not find_overload(f"{OUR_NAMESPACE}::own_kernels"):
        raise _DisagreementError("a definition has another overload")
    if native() is not None:  # without it, a call would import Dynamo
        x = torch.ones(1, requires_grad=True)
        torch_internals.base_of(x)
        operator.register_autograd(lambda _, gradient: (None, gradient * 3))
        result = operator(torch.zeros(1), x)
        if result.grad_fn.apply(torch.ones(1))[1].item() != 3:
            raise _DisagreementError("a node does not run its formula")


def _test_direct_route() -> None:
    module, probe = required_native(), _Probe()
    plain, keyed = (lambda: None), (lambda: None)
    others = torch.library.Library(OUR_NAMESPACE, "FRAGMENT")  # type: ignore[no-untyped-call]
    others.define(f"layout{_FUNCTIONAL}")  # type: ignore[no-untyped-call]
    others.impl("layout", plain, "CPU")  # type: ignore[no-untyped-call]
    others.impl("layout", keyed, "Autograd", with_keyset=True)  # type: ignore[no-untyped-call]
    if not module.recognise_kernels(f"{OUR_NAMESPACE}::layout", plain, keyed):
        raise _DisagreementError("the dispatcher holds Python kernels in another form")
    others.define(f"defined{_MUTATING}")  # type: ignore[no-untyped-call]
    others.impl("defined", probe.kernel, "CPU")  # type: ignore[no-untyped-call]
    probe.compare(Attachment(find_overload(f"{OUR_NAMESPACE}::defined")), has_formula=False)
    for name, schema in (("mutating", _MUTATING), ("functional", _FUNCTIONAL)):
        ours = _define_ours(f"our_{name}", schema, probe, Level.DIRECT)
        probe.compare(ours._kernels.attachments[0], has_formula=True)
        torchs = definition.torch_custom_op(
            f"{OUR_NAMESPACE}::torchs_{name}",
            probe.kernel,
            mutates_args=["out"] if schema is _MUTATING else [],
            schema=schema,
        )
        # Torch's wrapper of the kernel would import Dynamo.
        torch_internals.backend_functions(torchs)[None] = probe.kernel
        probe.compare(Attachment(torch_internals.overload_of(torchs)), has_formula=True)


def _test_boxed_route() -> None:
    idle.operator()
    x, add = torch.ones(2), find_overload("aten::add.Tensor")
    route = idle.route_of(add)
    registered = functools.partial(names().overload_type.__call__, add)
    if route.run(registered, x, 2, alpha=3).tolist() != [7, 7] or route.decide(x, x)[0] != "boxed":
        raise _DisagreementError(f"{add} gives another result on the boxed route")


def _failure_of(test: Callable[[], None]) -> str | None:
    try:
        (unseen(test) if native() else test)()
    except Exception as error:
        cause = error if isinstance(error, _DisagreementError) else repr(error)
        return f"the operators' self-test failed on torch {torch.__version__}: {cause}"
    return None


def _judge() -> Verdict:
    if missing := names().missing:
        return Verdict(Level.PUBLIC, f"torch {torch.__version__} lacks {', '.join(missing)}")
    if failure := _failure_of(_test_own_kernels):
        return Verdict(Level.PUBLIC, failure)
    if library.usable is None:
        return Verdict(Level.OWN_KERNELS, "our library is not loaded")
    if not hasattr(library.usable, "operators"):
        cause = f"the operators did not compile for torch {torch.__version__}"
        return Verdict(Level.OWN_KERNELS, f"{cause}, so our library has only the table; {_UPGRADE}")
    for cls in filter(
        torch_internals.has_torchs_call, (names().overload_type, names().packet_type)
    ):
        if not known_code.is_known(
            cls.__call__, torch_kernels.KNOWN[name := f"{cls.__name__}.__call__"]
        ):
            return Verdict(Level.OWN_KERNELS, f"this torch has changed {name}; {_UPGRADE}")
    if failure := _failure_of(_test_direct_route) or _failure_of(_test_boxed_route):
        return Verdict(Level.OWN_KERNELS, failure)
    return Verdict(Level.DIRECT)


_verdicts: dict[bool, Verdict] = {}  # by whether the library was loaded


def verdict() -> Verdict:
    with lock:
        has_library = library.usable is not None
        if has_library not in _verdicts:
            _verdicts[has_library] = _judge()
        return _verdicts[has_library]


def known_problem() -> str | None:
    """Does not run the test."""
    found = _verdicts.get(library.usable is not None)
    if changed := ", ".join(sorted(torch_kernels.changed_functions)):
        slower = f"this torch has changed custom_op's {changed}, so calls are slower; {_UPGRADE}"
        return (found and found.problem) or slower
    if missing := ", ".join(compiler_internals.missing_in_inductor):
        return f"Inductor lacks {missing}, so it may misplace an operator's write; {_UPGRADE}"
    return found.problem if found else None
