"""An operator's schema, and the values of its defaults."""

from __future__ import annotations

import dataclasses
import functools
import re
import sys
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import torch

MOST_PARAMETERS = 64  # torch's limit for a schema
_SEQUENCES = (list, tuple)

# A schema gives these defaults by their numbers.
_ENUMERATIONS = {
    "Layout": (
        "strided",
        "sparse_coo",
        "sparse_csr",
        "_mkldnn",
        "sparse_csc",
        "sparse_bsr",
        "sparse_bsc",
        "jagged",
    ),
    "MemoryFormat": ("contiguous_format", "preserve_format", "channels_last", "channels_last_3d"),
}


@dataclasses.dataclass(frozen=True)
class ValueType:
    base: str
    """Such as "Tensor", "int" or "Device"; for a list, that of its items."""
    is_list: bool
    may_be_none: bool
    """Whether the value, or an item of it, may be."""

    @classmethod
    def of(cls, argument: Any) -> ValueType:
        *wrappers, base = re.findall(r"[\w.]+", str(argument.real_type)) or [""]
        is_known = set(wrappers) <= {"List", "Optional"}
        return cls(base if is_known else "", "List" in wrappers, "Optional" in wrappers)

    def is_one(self, *bases: str) -> bool:
        """Whether it is a single value of one of these types. It may be optional."""
        return self.base in bases and not self.is_list

    @property
    def is_tensor_list(self) -> bool:
        return self.base == "Tensor" and self.is_list


TENSOR = ValueType("Tensor", is_list=False, may_be_none=False)


@dataclasses.dataclass(frozen=True)
class Parameter:
    name: str
    type: ValueType
    is_mutated: bool
    is_keyword_only: bool
    has_default: bool
    schema_default: Any
    """As the dispatcher would hand it on."""
    default: Any
    """What a kernel, a fake or setup_context gets where the dispatcher leaves the argument out."""


@functools.cache
def _dtype_numbered(number: int) -> torch.dtype:
    return torch.ops.aten.empty.memory_format([0], dtype=number, device="meta").dtype  # type: ignore[no-any-return]


def _read_parameter(argument: Any, own_defaults: Mapping[str, Any]) -> Parameter:
    kind, value = ValueType.of(argument), argument.default_value
    if type(value) is int and kind.base == "ScalarType":
        value = _dtype_numbered(value)
    elif type(value) is int and kind.base in _ENUMERATIONS:
        value = getattr(torch, _ENUMERATIONS[kind.base][value])
    return Parameter(
        sys.intern(argument.name),
        kind,
        is_mutated=argument.alias_info is not None and argument.alias_info.is_write,
        is_keyword_only=argument.kwarg_only,
        has_default=argument.has_default_value(),
        schema_default=value,
        default=own_defaults.get(argument.name, value),
    )


class Signature:
    buffers: tuple[str, ...] = ()
    """For `op(..., out=buffer)`: the last parameters, which stand for the operator's outputs."""
    check_buffers: Callable[..., object] | None = None
    """Takes a value for each parameter, and raises where the buffers do not fit."""

    def __init__(
        self,
        name: str,
        schema: Any,
        own_defaults: Mapping[str, Any],
        non_differentiable: Container[str] = (),
    ) -> None:
        """`own_defaults` are a function's, for a schema that was inferred from it."""
        self.name = name
        self.parameters = tuple(_read_parameter(each, own_defaults) for each in schema.arguments)
        self.keywords = tuple(each.name for each in self.parameters if each.is_keyword_only)
        self.positional = len(self.parameters) - len(self.keywords)
        self.mutated = tuple(at for at, each in enumerate(self.parameters) if each.is_mutated)
        # Those of the mutated arguments that autograd gives a history.
        self.recorded = tuple(
            at for at in self.mutated if self.parameters[at].name not in non_differentiable
        )
        self.results = tuple(map(ValueType.of, schema.returns))
        aliases = [each.alias_info for each in schema.returns]
        self.has_aliased_results = any(alias is not None for alias in aliases)
        self.returns_a_view = any(alias is not None and not alias.is_write for alias in aliases)
        # For each result that is a mutated argument, that parameter.
        self.returned = {
            result: at
            for result, alias in enumerate(aliases)
            for at in self.mutated
            if alias is not None and alias.before_set == schema.arguments[at].alias_info.before_set
        }

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """A value for each parameter, from those that the dispatcher has passed."""
        values = [*args]
        for each in self.parameters[len(args) :]:
            default = each.default.copy() if isinstance(each.default, list) else each.default
            values.append(kwargs.get(each.name, default))
        return values

    def split(self, values: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        by_keyword = zip(self.keywords, values[self.positional :], strict=True)
        return tuple(values[: self.positional]), dict(by_keyword)

    def as_tuple(self, result: Any) -> tuple[Any, ...]:
        return (result,) if len(self.results) == 1 else result or ()

    def as_result(self, results: Sequence[Any]) -> Any:
        return results[0] if len(results) == 1 else tuple(results) or None


def tensors_in(*values: object) -> list[torch.Tensor]:
    tensors = []
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif isinstance(value, _SEQUENCES):
            tensors += [item for item in value if isinstance(item, torch.Tensor)]
    return tensors


def can_have_gradient(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
