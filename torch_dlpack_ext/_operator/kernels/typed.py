"""A typed kernel of the C++ kit as an operator: its signature gives the schema and the fake."""

from __future__ import annotations

import ast
import dataclasses
import json
import math
import re
from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Any

import torch

from ..schema.named_sizes import spell_sizes
from ..schema.shape_text import parse_shape
from ..schema.shapes import Operand, Shapes
from .typed_layout import layout_problem

# What spell_tensor() in dlx/typed_signature.h writes.
_TENSOR = re.compile(
    r"typing\.Annotated\[typing\.Any, "
    r"'(optional )?(mutated )?(?:(strided|rows) )?([\w|]+)\[(.*?)\]'\]"
)
_SIZE = re.compile(r"typing\.Annotated\[int, '(\w)'\]")
_SCALARS = {"int": "SymInt", "float": "float", "bool": "bool", "str": "str", "None": "()"}
_SEQUENCE = re.compile(r"(?:collections\.abc\.Sequence|list)\[(.*)\]")


@dataclasses.dataclass(frozen=True)
class _Tensor:
    says_optional: bool
    is_mutated: bool
    strides: str
    dtypes: list[str]
    """One for each variant of the kernel, or one for all."""
    axes: list[str]

    @classmethod
    def find_all(cls, annotation: str) -> list[_Tensor]:
        return [
            cls(bool(optional), bool(mutated), strides, dtypes.split("|"), axes.split(", "))
            for optional, mutated, strides, dtypes, axes in _TENSOR.findall(annotation)
        ]

    def shape_text(self) -> str:
        return " ".join("*leading" if axis == "*" else axis for axis in self.axes)

    def dtype_in(self, variant: int) -> torch.dtype | None:
        return getattr(torch, self.dtypes[variant % len(self.dtypes)], None)


def _schema_type(node: ast.expr) -> str:
    text = ast.unparse(node)
    if isinstance(node, ast.BinOp) and ast.unparse(node.right) == "None":
        return f"{_schema_type(node.left)}?"
    if isinstance(node, ast.Subscript) and text.startswith("tuple["):
        return f"({', '.join(map(_schema_type, getattr(node.slice, 'elts', [node.slice])))})"
    if isinstance(node, ast.Subscript) and _SEQUENCE.fullmatch(text):
        return f"{_schema_type(node.slice)}[]"
    if _TENSOR.fullmatch(text) or _SIZE.fullmatch(text):
        return "Tensor" if _TENSOR.fullmatch(text) else "SymInt"
    if text not in _SCALARS:
        raise ValueError(f"a schema lacks the type {text}; use int, float, bool, str or a list")
    return _SCALARS[text]


def _schema_default(name: str, value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(_schema_default(name, item) for item in value)}]"
    if isinstance(value, str) and value.isascii() and value.isprintable():
        return json.dumps(value)
    if value is None or (isinstance(value, int | float) and math.isfinite(value)):
        return repr(value)
    raise ValueError(f"a schema cannot hold the default of {name}; make it None, or remove it")


def _drop_false_nones(arguments: list[ast.arg]) -> None:
    """From kit 0.3 on, every tensor shows "| None", and an optional one says that it is.

    Each kernel has a required tensor, which kit 0.2 shows without "| None".
    """
    tensors = [
        (each, each.annotation, found[0])
        for each in arguments
        if each.annotation and (found := _Tensor.find_all(ast.unparse(each.annotation)))
    ]
    if all(isinstance(annotation, ast.BinOp) for _, annotation, _ in tensors):
        for argument, annotation, tensor in tensors:
            if isinstance(annotation, ast.BinOp) and not tensor.says_optional:
                argument.annotation = annotation.left


def is_typed(function: object) -> bool:
    overloads = getattr(function, "__nb_signature__", ())
    return any(_TENSOR.search(text.replace('"', "'")) for text, *_ in overloads)


class TypedKernel:
    def __init__(self, function: Any) -> None:
        self._name = function.__name__
        self._names: dict[str, int] = {}
        self._operands: list[Operand] = []
        self._inputs: dict[str, _Tensor] = {}
        try:
            self._read(*function.__nb_signature__)
        except ValueError as error:
            raise ValueError(f"{self._name} cannot be an operator as it is: {error}") from None
        self.mutated = tuple(name for name, tensor in self._inputs.items() if tensor.is_mutated)

    def _read(self, overload: tuple[str, object, Any], *others: object) -> None:
        if others:
            raise ValueError("it has several overloads; join them with dlx::variants()")
        text, _, given_defaults = overload
        # nanobind writes a backslash and an index for each default. With "=" it is only its text.
        defaults = [... if f"\\={at}" in text else v for at, v in enumerate(given_defaults or ())]
        try:
            definition = ast.parse(re.sub(r"\\=?(\d+)", r"\1", text) + ": ...").body[0]
        except SyntaxError:
            raise ValueError("a name in it is not valid in Python; rename that") from None
        assert isinstance(definition, ast.FunctionDef) and definition.returns is not None
        given, returns = definition.args, definition.returns
        indices = [
            *[None] * (len(given.args) - len(given.defaults)),
            *given.defaults,
            *given.kw_defaults,
        ]
        arguments = [*given.args, *given.kwonlyargs]
        _drop_false_nones(arguments)
        parameters: list[Parameter] = []
        texts = []
        for argument, index in zip(arguments, indices, strict=True):
            by_keyword = argument in given.kwonlyargs
            kind = Parameter.KEYWORD_ONLY if by_keyword else Parameter.POSITIONAL_OR_KEYWORD
            default = defaults[ast.literal_eval(index)] if index else Parameter.empty
            texts.append(self._read_parameter(argument, len(parameters), default))
            parameters.append(Parameter(argument.arg, kind, default=default))
        if given.kwonlyargs:
            texts.insert(len(given.args), "*")
        self._signature = Signature(parameters)
        self._outputs = _Tensor.find_all(ast.unparse(returns))
        results = [
            Operand("the result", parse_shape(each.shape_text(), self._names))
            for each in self._outputs
        ]
        self._shapes = Shapes(self._name, self._operands, results, self._names)
        self.schema = f"({', '.join(texts)}) -> {_schema_type(returns)}"
        # A number that the kernel returns is not known without running it.
        self.has_fake = bool(self._outputs) or ast.unparse(returns) == "None"

    def _read_parameter(self, argument: ast.arg, at: int, default: object) -> str:
        """Returns its text in the schema."""
        assert argument.annotation is not None
        name, kind = argument.arg, _schema_type(argument.annotation)
        annotation, is_optional = ast.unparse(argument.annotation), kind.endswith("?")
        if size := _SIZE.match(annotation):
            axes = parse_shape(size[1], self._names)
            self._operands.append(Operand(name, axes, at, True, is_optional))
        for tensor in _Tensor.find_all(annotation):
            axes = parse_shape(tensor.shape_text(), self._names)
            self._operands.append(Operand(name, axes, at, is_optional=is_optional))
            if tensor.is_mutated:
                kind = kind.replace("Tensor", f"Tensor(a{len(self._inputs)}!)")
            self._inputs[name] = tensor
        suffix = "" if default is Parameter.empty else f"={_schema_default(name, default)}"
        return f"{kind} {name}{suffix}"

    def fake(self, /, *args: Any, **kwargs: Any) -> Any:
        """Refuses the dtypes, sizes, strides and mixed devices that the kernel would."""
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        tensors = {n: bound.arguments[n] for n in self._inputs if bound.arguments[n] is not None}
        variant, sizes = (
            self._choose_variant(tensors),
            self._shapes.match([*bound.arguments.values()]),
        )
        device, *others = {tensor.device for tensor in tensors.values()}
        if others:
            places = ", ".join(f"{name} is on {each.device}" for name, each in tensors.items())
            raise ValueError(f"{self._name}(): {places}; move them to one device")
        for name, tensor in tensors.items():
            self._check_layout(name, tensor)
        shapes = [sizes.shape_of(each.axes, each.name) for each in self._shapes.outputs]
        results = tuple(
            torch.empty(shape, dtype=output.dtype_in(variant), device=device)
            for shape, output in zip(shapes, self._outputs, strict=True)
        )
        return results if len(results) > 1 else results[0] if results else None

    def _choose_variant(self, tensors: dict[str, torch.Tensor]) -> int:
        count = max(len(each.dtypes) for each in (*self._inputs.values(), *self._outputs))
        variants = list(range(count))
        for name, tensor in tensors.items():
            declared = self._inputs[name]
            variants = [each for each in variants if declared.dtype_in(each) == tensor.dtype]
            if not variants:
                raise TypeError(
                    f"{self._name}(): {name} has dtype {tensor.dtype}, which does not fit "
                    f"{'|'.join(declared.dtypes)} and the other arguments; convert it"
                )
        return variants[0]

    def _check_layout(self, name: str, tensor: torch.Tensor) -> None:
        declared = self._inputs[name]
        merged = tensor.ndim - len(declared.axes) + 1 if declared.axes[0] == "*" else 0
        if problem := layout_problem(tensor, declared.strides, declared.is_mutated, merged):
            raise BufferError(
                f"{self._name}(): {name} has shape {spell_sizes(tensor.shape)} and strides "
                f"{spell_sizes(tensor.stride())}, {problem}; pass a contiguous copy"
            )


def without_a_table(function: Callable[..., Any]) -> Callable[..., Any]:
    """Torch before 2.10 has only __dlpack__, which refuses a tensor that requires grad."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        return function(*(a.detach() if isinstance(a, torch.Tensor) else a for a in args), **kwargs)

    return kernel
