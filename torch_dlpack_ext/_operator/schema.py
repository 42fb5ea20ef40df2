"""An operator's schema, and how its arguments become the kernel's."""

from __future__ import annotations

import dataclasses
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

Like = str | Callable[..., Any]

_BASES: dict[str, type | tuple[type, ...]] = {
    "Tensor": torch.Tensor,
    "int": int,
    "SymInt": int,
    "float": float,
    "bool": bool,
    "str": str,
    "Scalar": (bool, int, float),
    "ScalarType": torch.dtype,
    "Device": torch.device,
    "Layout": torch.layout,
    "MemoryFormat": torch.memory_format,
}
_MOST_DIRECT_ARGUMENTS = 128  # kMostArguments in csrc/operator/signature.h
_ENUMERATIONS = (torch.dtype, torch.layout, torch.memory_format)
# A schema gives these defaults by their numbers.
_LAYOUTS = (
    "strided",
    "sparse_coo",
    "sparse_csr",
    "_mkldnn",
    "sparse_csc",
    "sparse_bsr",
    "sparse_bsc",
)
_FORMATS = ("contiguous_format", "preserve_format", "channels_last", "channels_last_3d")
_TOKEN = re.compile(r""" "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])*' | . """, re.VERBOSE | re.DOTALL)


@dataclasses.dataclass(frozen=True)
class ValueType:
    base: type | tuple[type, ...] | None
    """None for a type that only the dispatcher can convert."""
    optional: bool = False
    is_list: bool = False
    optional_items: bool = False

    @classmethod
    def parse(cls, text: str) -> ValueType:
        bare = re.sub(r"\([^()]*\)", "", text).partition(" ")[0]
        match = re.fullmatch(r"(\w+)(?:(\??)(\[\d*\]))?(\??)", bare)
        if match is None:
            return cls(None)
        name, optional_items, brackets, optional = match.groups()
        return cls(_BASES.get(name), bool(optional), bool(brackets), bool(optional_items))


@dataclasses.dataclass(frozen=True)
class Parameter:
    name: str
    text: str
    type: ValueType
    mutated: bool
    keyword_only: bool
    has_default: bool
    default: Any


@dataclasses.dataclass(frozen=True)
class Output:
    name: str
    position: int
    """Among the kernel's arguments."""
    like: int | None
    """Among the operator's parameters."""
    make: Callable[..., torch.Tensor] | None


def _split(text: str) -> list[str]:
    """The items of the first parenthesised list, which may hold strings and other lists."""
    items, depth = [""], 0
    for token in _TOKEN.findall(text[text.index("(") + 1 :]):
        depth += (token in "([") - (token in ")]")
        if depth < 0:
            break
        if token == "," and depth == 0:
            items.append("")
        else:
            items[-1] += token
    return [item.strip() for item in items if item.strip() not in ("", "*")]


def _default_of(argument: torch._C.Argument, base: object) -> Any:
    value = argument.default_value
    if type(value) is not int:
        return value
    if base is torch.dtype:
        return torch.ops.aten.empty.memory_format([0], dtype=value, device="meta").dtype
    names = {torch.layout: _LAYOUTS, torch.memory_format: _FORMATS}.get(base)  # type: ignore[call-overload]
    return getattr(torch, names[value]) if names else value


def _read_parameters(schema: torch._C.FunctionSchema, written: str) -> list[Parameter]:
    """Torch prints types in one form, but some defaults in a form that it cannot read."""
    parameters = []
    for argument, printed, text in zip(
        schema.arguments, _split(str(schema)), _split(written), strict=True
    ):
        kind = ValueType.parse(printed)
        mutated = argument.alias_info is not None and argument.alias_info.is_write
        parameters.append(
            Parameter(
                sys.intern(argument.name),
                text,
                kind,
                mutated,
                argument.kwarg_only,
                argument.has_default_value(),
                _default_of(argument, kind.base),
            )
        )
    return parameters


def empty_like(like: torch.Tensor) -> torch.Tensor:
    return torch.empty(like.shape, dtype=like.dtype, device=like.device)


def tensors_in(*values: object) -> list[torch.Tensor]:
    items = (item for v in values for item in (v if isinstance(v, list | tuple) else [v]))
    return [item for item in items if isinstance(item, torch.Tensor)]


def _maker(name: str, describe: Callable[..., Any]) -> Callable[..., torch.Tensor]:
    def is_shape(value: object) -> bool:
        return isinstance(value, list | tuple) and all(
            isinstance(size, int | torch.SymInt) for size in value
        )

    def make(*args: Any, **kwargs: Any) -> torch.Tensor:
        like = describe(*args, **kwargs)
        if isinstance(like, torch.Tensor):
            return empty_like(like)
        shape, dtype = like, None
        if isinstance(like, list | tuple) and len(like) == 2 and isinstance(like[1], torch.dtype):
            shape, dtype = like
        tensors = tensors_in(*args, *kwargs.values())
        if not is_shape(shape) or not tensors:
            raise TypeError(
                f"the function for the output {name!r} returned {like!r}; return a tensor or, "
                "where the operator has a tensor argument, a shape or (shape, dtype)"
            )
        return torch.empty(shape, dtype=dtype or tensors[0].dtype, device=tensors[0].device)

    return make


class Signature:
    """From the kernel's schema. The operator has the same, but that it returns the outputs."""

    def __init__(self, written: str, outputs: Mapping[str, Like]) -> None:
        schema = torch._C.parse_schema(f"kernel{written}")
        kernel = _read_parameters(schema, written)
        self.parameters = [each for each in kernel if each.name not in outputs]
        self.keywords = tuple(each.name for each in self.parameters if each.keyword_only)
        self.kernel_keywords = tuple(each.name for each in kernel if each.keyword_only)
        self.outputs = [self._read_output(kernel, *output) for output in outputs.items()]
        self._kernel_names = [each.name for each in kernel]
        self._is_plain = not outputs and not self.keywords
        if outputs and schema.returns:
            raise ValueError(
                f"{schema} returns a result; with `outputs`, make the kernel return None"
            )
        returned = str(schema).rpartition(") -> ")[2]
        texts = _split(returned) if returned.startswith("(") else [returned]
        self.results = [*map(ValueType.parse, ["Tensor"] * len(outputs) or texts)]
        self.allows_direct_route = (
            all(kind.base for kind in (*self.results, *(each.type for each in kernel)))
            # The dispatcher hands these on as numbers.
            and not any(kind.base in _ENUMERATIONS for kind in self.results)
            and not any(each.type.base in _ENUMERATIONS and each.type.is_list for each in kernel)
            and all(result.alias_info is None for result in schema.returns)
            and len(self.results) == (len(outputs) or len(schema.returns))
            and len(kernel) <= _MOST_DIRECT_ARGUMENTS
        )

    def _read_output(self, kernel: Sequence[Parameter], name: str, like: Like) -> Output:
        def find(among: Sequence[Parameter], wanted: str, role: str) -> int:
            tensors = {
                p.name: at for at, p in enumerate(among) if p.type == ValueType(torch.Tensor)
            }
            if wanted not in tensors:
                raise ValueError(
                    f"`outputs` gives {wanted!r} as {role}, which must be a Tensor argument; "
                    f"name one of {list(tensors)}"
                )
            return tensors[wanted]

        position = find(kernel, name, "an output")
        if isinstance(like, str):
            return Output(name, position, find(self.parameters, like, "a model"), None)
        if not callable(like):
            raise TypeError(
                f"`outputs` says that {name!r} is like {like!r}; "
                "give an argument's name, or a function of the arguments"
            )
        return Output(name, position, None, _maker(name, like))

    def with_outputs_returned(self) -> str:
        positional = [each.text for each in self.parameters if not each.keyword_only]
        keywords = [each.text for each in self.parameters if each.keyword_only]
        arguments = ", ".join([*positional, *(["*", *keywords] if keywords else [])])
        return f"({arguments}) -> ({', '.join(['Tensor'] * len(self.outputs))})"

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The dispatcher leaves out the arguments that equal their defaults."""
        values = {each.name: value for each, value in zip(self.parameters, args, strict=False)}
        for each in self.parameters[len(args) :]:
            default = each.default.copy() if isinstance(each.default, list) else each.default
            values[each.name] = kwargs.get(each.name, default)
        return values

    def allocate(self, values: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        args = [value for name, value in values.items() if name not in self.keywords]
        kwargs = {name: values[name] for name in self.keywords}
        return {
            output.name: output.make(*args, **kwargs)
            if output.make
            else empty_like(values[self.parameters[output.like or 0].name])
            for output in self.outputs
        }

    def fake(self, *args: Any, **kwargs: Any) -> Any:
        return _as_result(self.allocate(self.bind(args, kwargs)))

    def call(
        self, kernel: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if self._is_plain and len(args) == len(self.parameters):
            return kernel(*args)
        values = self.bind(args, kwargs)
        outputs = self.allocate(values) if self.outputs else {}
        values |= outputs
        keywords = {name: values[name] for name in self.kernel_keywords}
        result = kernel(*[values[n] for n in self._kernel_names if n not in keywords], **keywords)
        return _as_result(outputs) if outputs else result


def _as_result(outputs: Mapping[str, torch.Tensor]) -> Any:
    tensors = tuple(outputs.values())
    return tensors[0] if len(tensors) == 1 else tensors
