"""How an operator's arguments become those of a kernel or a fake.

The dispatcher leaves out the arguments that equal their defaults. A function of custom_op's user
gets them back, unless it has no parameter for them. Anyone else's function keeps its own defaults.
"""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .signature import Signature

OUTPUT = -1


def _lacking(function: Callable[..., Any], own: Signature) -> set[str]:
    """The names in `own` that the function has no parameter for."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        # A compiled kernel needs every argument. One of torch's functions is as in torch.
        owner = getattr(function, "__objclass__", function)
        is_torchs = str(getattr(owner, "__module__", "")).partition(".")[0] == "torch"
        return {each.name for each in own.parameters} if is_torchs else set()
    kinds = [each.kind for each in parameters]
    kind, lacking = inspect.Parameter, set[str]()
    if kind.VAR_POSITIONAL not in kinds:
        taken = kinds.count(kind.POSITIONAL_ONLY) + kinds.count(kind.POSITIONAL_OR_KEYWORD)
        lacking |= {each.name for each in own.parameters[taken : own.positional]}
    if kind.VAR_KEYWORD not in kinds:
        lacking |= set(own.keywords) - {each.name for each in parameters}
    return lacking


@dataclasses.dataclass(frozen=True)
class Convention:
    sources: tuple[int, ...]
    """For each of the function's arguments: the operator's parameter, or OUTPUT."""
    positional: int
    keywords: tuple[str, ...]
    omitted: frozenset[int]
    """The operator's parameters that the function does not get while they are defaulted."""

    @classmethod
    def of_dispatcher(cls, signature: Signature) -> Convention:
        everything = range(len(signature.parameters))
        return cls((*everything,), signature.positional, signature.keywords, frozenset(everything))

    @classmethod
    def of(cls, function: Callable[..., Any], own: Signature, operator: Signature) -> Convention:
        """`own` is the function's signature, which may have outputs."""
        places = {each.name: at for at, each in enumerate(operator.parameters)}
        defaulted = {each.name for each in operator.parameters if each.has_default}
        omitted = defaulted and defaulted & _lacking(function, own)
        return cls(
            tuple(places.get(each.name, OUTPUT) for each in own.parameters),
            own.positional,
            own.keywords,
            frozenset(places[name] for name in omitted),
        )

    def arrange(
        self,
        values: Sequence[Any],
        outputs: Mapping[int, Any],
        passed: int,
        passed_keywords: Mapping[str, Any],
    ) -> tuple[list[Any], dict[str, Any]]:
        """The dispatcher has passed the first `passed` of `values`, and the keywords."""
        arguments = [
            outputs[at] if source == OUTPUT else values[source]
            for at, source in enumerate(self.sources)
        ]
        if not (self.omitted or self.keywords):
            return arguments, {}
        count = self.positional
        while count and (last := self.sources[count - 1]) in self.omitted and last >= passed:
            count -= 1
        return arguments[:count], {
            name: arguments[at]
            for at, name in enumerate(self.keywords, self.positional)
            if name in passed_keywords or self.sources[at] not in self.omitted
        }
