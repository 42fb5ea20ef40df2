"""Faster calls of other people's operators, and faster launches of Triton's kernels."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from ._operator import self_test
from ._operator.native import lock, native
from ._operator.routes import attach
from ._operator.torch_internals import OUR_NAMESPACE, names
from ._triton import attach as triton

VARIABLE = "TORCH_DLPACK_EXT_ACCELERATE"
_LAUNCHES = "Triton's launches"
_MOST_SHOWN = 5

_active: list[Acceleration] = []


def namespace_of(operator: Any) -> str:
    return str(operator).partition(".")[0]


def is_accelerated(namespace: str) -> bool:
    return namespace != OUR_NAMESPACE and any(namespace in each.namespaces for each in _active)


def accelerated_namespaces() -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for each in [*_active] for name in each.namespaces))


def _split(value: str) -> list[str]:
    return value.strip().strip("\"'").replace(",", " ").split()


class _Variable:
    """Keeps the environment's variable in step with the handles, so that workers follow them."""

    def __init__(self) -> None:
        self._users: str | None = None  # the value that it would have without us
        self._ours: str | None = None

    def update(self) -> None:
        if os.environ.get(VARIABLE) != self._ours:
            self._users = os.environ.get(VARIABLE)
        given = _split(self._users or "")
        added = [name for name in accelerated_namespaces() if name not in given]
        self._ours = ",".join([*given, *added]) if added else self._users
        if self._ours is None:
            os.environ.pop(VARIABLE, None)
        else:
            os.environ[VARIABLE] = self._ours


_variable = _Variable()


def _is_taken(namespace: str) -> bool:
    return is_accelerated(namespace) and not self_test.verdict().problem


def _take(operator: Any) -> None:
    if _is_taken(namespace_of(operator)):
        attach.attach_to_foreign(operator, is_active=True)


def _obstacle_of(name: str) -> str | None:
    try:
        overload = attach.find_overload(name)
    except AttributeError:
        return "it has a kernel or a fake, but nobody has defined it"
    if isinstance(overload, names().overload_type):
        attach.meet_newcomer(overload)
    if (attachment := attach.attachment_of(overload)) is None:
        return "its schema cannot be read, or torch.ops has something else under its name"
    if attachment.is_ours:
        return "torch_dlpack_ext.custom_op has given it the direct route already"
    attachment.renew()
    if not attachment.spec.python_kernels:
        return None
    if not any(each.type.base == "Tensor" for each in attachment.spec.signature.parameters):
        return "it has no tensor argument"
    obstacles = [lane.obstacle for lane in attachment.spec.lanes.values() if not lane.is_boxed]
    return None if None in obstacles else " and ".join(dict.fromkeys(map(str, obstacles)))


class Acceleration:
    """What accelerate() returns. Printing it shows what it took, and what it skipped and why."""

    namespaces: tuple[str, ...]
    """Those that it was given."""

    def __init__(self, namespaces: tuple[str, ...]) -> None:
        self.namespaces = namespaces
        with lock:
            _active.append(self)
            _variable.update()
            triton.take_launches(is_accelerated(triton.NAMESPACE))
            if native() is not None:
                attach.set_newcomer_hook(_take, is_wanted=True)
                attach.select_foreign(_is_taken)
            self._has_hook = native() is not None

    def undo(self) -> None:
        """Put everything back, but for what another handle has asked for too. Repeatable."""
        with lock:
            if self not in _active:
                return
            _active.remove(self)
            _variable.update()
            triton.take_launches(is_accelerated(triton.NAMESPACE))
            if self._has_hook:
                attach.select_foreign(_is_taken)
                attach.set_newcomer_hook(_take, is_wanted=False)

    def __enter__(self) -> Acceleration:
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()

    def _survey(self) -> dict[str, str | None]:
        """For each operator as it is defined now, or a whole namespace: why it is skipped."""
        problem = self_test.verdict().problem if self in _active else "undo() has been called"
        defined = [] if problem else sorted(names().all_operator_names())
        found: dict[str, str | None] = {}
        for namespace in self.namespaces:
            operators = [name for name in defined if name.startswith(f"{namespace}::")]
            if namespace == triton.NAMESPACE and self in _active:
                found[_LAUNCHES] = triton.why_not()
                found |= {name: _obstacle_of(name) for name in operators}
            elif problem or namespace == OUR_NAMESPACE:
                found[namespace] = problem or "it holds this package's own helpers"
            elif not operators:
                found[namespace] = "it has no operator so far; import its library, or fix the name"
            else:
                found |= {name: _obstacle_of(name) for name in operators}
        return found

    @property
    def taken(self) -> list[str]:
        """The operators that have a faster route now, such as "my::op" and "my::op.out"."""
        return [name for name, obstacle in self._survey().items() if obstacle is None]

    @property
    def skipped(self) -> dict[str, str]:
        """Each other operator, and each namespace that has matched nothing, with the reason."""
        return {name: obstacle for name, obstacle in self._survey().items() if obstacle}

    def __repr__(self) -> str:
        found = self._survey()
        skipped = [f"  skipped {name}: {obstacle}" for name, obstacle in found.items() if obstacle]
        taken = [f"  took {name}" for name, obstacle in found.items() if not obstacle]
        lines = []
        for verb, each, field in (("took", taken, "taken"), ("skipped", skipped, "skipped")):
            lines += each[:_MOST_SHOWN]
            if len(each) > _MOST_SHOWN:
                lines.append(f"  {verb} {len(each):,} in all; the handle's `{field}` has the rest")
        return "\n".join([f"accelerate({', '.join(map(repr, self.namespaces))})", *lines])


def _read_namespace(value: object) -> str:
    if isinstance(value, ModuleType) and value.__name__.startswith("torch.ops."):
        return value.__name__.removeprefix("torch.ops.")
    if not isinstance(value, str):
        raise TypeError(f"accelerate() got {value!r}; give a namespace's name, such as 'vllm'")
    name = value.strip().removeprefix("torch.ops.")
    if not name.isidentifier():
        raise ValueError(
            f"{value!r} is not an operator namespace; give the `ns` of torch.ops.ns.name"
        )
    return name


def accelerate(*namespaces: str | Iterable[str]) -> Acceleration:
    """Speed up the calls of the operators in these namespaces, with Python or C++ kernels.

    It covers those that exist and those that are defined later, in every form of call, and changes
    nothing but their speed. The name "triton" also covers each launch of a `@triton.jit` kernel.
    It adds the namespaces to TORCH_DLPACK_EXT_ACCELERATE, so that worker
    processes get them too. The handle is a context manager, which undoes all that at the end.
    """
    given: list[object] = []
    for each in namespaces:
        if isinstance(each, str):
            given += [part for part in each.split(",") if part.strip()]
        else:
            is_one = isinstance(each, ModuleType) or not isinstance(each, Iterable)
            given += [each] if is_one else each
    if not given:
        raise ValueError("accelerate() got no namespace; give the `ns` of torch.ops.ns.name")
    return Acceleration(tuple(dict.fromkeys(map(_read_namespace, given))))


def accelerate_from_environment() -> None:
    value = os.environ.get(VARIABLE, "")
    try:
        if given := _split(value):
            accelerate(given)
    except ValueError as error:
        message = f"{VARIABLE}={value} accelerates nothing: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
