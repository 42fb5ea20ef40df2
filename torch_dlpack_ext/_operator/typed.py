"""A typed kernel of the C++ kit as an operator: its signature gives the schema and the fake."""

from __future__ import annotations

import ast
import dataclasses
import inspect
import operator
import re
import typing
from collections.abc import Callable
from typing import Any

import torch
from torch._library.infer_schema import infer_schema

# What spell_tensor() in dlx/typed_signature.h writes.
_TENSOR = re.compile(
    r"typing\.Annotated\[typing\.Any, '(mutated )?(?:strided )?([\w|]+)\[(.*?)\]'\]"
)
_SIZE = re.compile(r"typing\.Annotated\[int, '(\w)'\]")
_SCALARS = {"int": int, "float": float, "bool": bool, "str": str}
_SEQUENCE = re.compile(r"(?:collections\.abc\.Sequence|list)\[(.*)\]")


@dataclasses.dataclass(frozen=True)
class _Tensor:
    is_mutated: bool
    dtypes: list[str]
    """One for each variant of the kernel, or one for all."""
    axes: list[str]

    @classmethod
    def find_all(cls, annotation: str) -> list[_Tensor]:
        return [
            cls(bool(mutated), dtypes.split("|"), axes.split(", ") if axes else [])
            for mutated, dtypes, axes in _TENSOR.findall(annotation)
        ]

    def dtype_in(self, variant: int) -> torch.dtype | None:
        return getattr(torch, self.dtypes[variant % len(self.dtypes)], None)


def _python_type(node: ast.expr) -> Any:
    """As torch's infer_schema takes it on every version. Raises KeyError for any other."""
    text = ast.unparse(node)
    if isinstance(node, ast.BinOp) and ast.unparse(node.right) == "None":
        return typing.Optional[_python_type(node.left)]  # noqa: UP045
    if isinstance(node, ast.Subscript) and text.startswith("tuple["):
        return typing.Tuple[tuple(map(_python_type, getattr(node.slice, "elts", [node.slice])))]  # noqa: UP006
    if isinstance(node, ast.Subscript) and _SEQUENCE.fullmatch(text):
        return typing.Sequence[_python_type(node.slice)]  # type: ignore[misc]
    if text == "None":
        return None
    return (
        torch.Tensor
        if _TENSOR.fullmatch(text)
        else int
        if _SIZE.fullmatch(text)
        else _SCALARS[text]
    )


def is_typed(function: object) -> bool:
    overloads = getattr(function, "__nb_signature__", ())
    return any(_TENSOR.search(text.replace('"', "'")) for text, *_ in overloads)


class TypedKernel:
    def __init__(self, function: Any) -> None:
        self._name = function.__name__
        if len(function.__nb_signature__) > 1:
            raise ValueError(
                f"{self._name} has several overloads, and an operator has one schema; "
                "give schema= and mutates_args=, or join them with dlx::variants()"
            )
        ((text, _, defaults),) = function.__nb_signature__
        # nanobind puts a backslash and an index in place of each default.
        text = re.sub(r"\\=?(\d+)", r"\1", text)
        definition = typing.cast(ast.FunctionDef, ast.parse(f"{text}: ...").body[0])
        assert definition.returns is not None
        self._annotations: dict[str, str] = {}
        self._outputs = _Tensor.find_all(ast.unparse(definition.returns))
        try:
            self._signature = self._read_signature(definition.args, definition.returns, defaults)
        except KeyError as error:
            raise ValueError(
                f"{self._name} has the type {error}, which a schema lacks; "
                "use int, float, bool, str or a list of numbers there"
            ) from None
        self._inputs = {
            name: tensor
            for name, annotation in self._annotations.items()
            for tensor in _Tensor.find_all(annotation)
        }
        self.mutated = tuple(name for name, tensor in self._inputs.items() if tensor.is_mutated)
        # A number that the kernel returns is not known without running it.
        self.has_fake = bool(self._outputs) or self._signature.return_annotation is None

    def _read_signature(
        self, given: ast.arguments, returns: ast.expr, defaults: Any
    ) -> inspect.Signature:
        positional = [None] * (len(given.args) - len(given.defaults)) + given.defaults
        parameters = []
        for kind, arguments, indices in (
            (inspect.Parameter.POSITIONAL_OR_KEYWORD, given.args, positional),
            (inspect.Parameter.KEYWORD_ONLY, given.kwonlyargs, given.kw_defaults),
        ):
            for argument, index in zip(arguments, indices, strict=True):
                assert argument.annotation is not None
                self._annotations[argument.arg] = ast.unparse(argument.annotation)
                annotation = _python_type(argument.annotation)
                default = defaults[ast.literal_eval(index)] if index else inspect.Parameter.empty
                parameters.append(
                    inspect.Parameter(argument.arg, kind, default=default, annotation=annotation)
                )
        return inspect.Signature(parameters, return_annotation=_python_type(returns))

    def schema(self) -> str:
        def prototype() -> None:
            pass

        prototype.__signature__ = self._signature  # type: ignore[attr-defined]
        return infer_schema(prototype, mutates_args=self.mutated)

    def fake(self, *args: Any, **kwargs: Any) -> Any:
        """Refuses the dtypes and sizes that the kernel would."""
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        tensors = {n: bound.arguments[n] for n in self._inputs if bound.arguments[n] is not None}
        variant, sizes = self._choose_variant(tensors), self._match_sizes(bound.arguments)
        device = next(iter(tensors.values())).device
        results = tuple(
            torch.empty(
                [
                    size
                    for axis in output.axes
                    for size in ([int(axis)] if axis.isdigit() else sizes[axis])
                ],
                dtype=output.dtype_in(variant),
                device=device,
            )
            for output in self._outputs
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

    def _match_sizes(self, values: dict[str, Any]) -> dict[str, list[Any]]:
        """Each letter's size, and the sizes that "*" stands for."""
        known: dict[str, list[Any]] = {}
        for name, value in values.items():
            if size := _SIZE.fullmatch(self._annotations[name]):
                axes, shape = [size[1]], [value]
            elif name in self._inputs and value is not None:
                axes, shape = self._inputs[name].axes, list(value.shape)
            else:
                continue
            self._match_shape(name, axes, shape, known)
        return known

    def _match_shape(
        self, name: str, axes: list[str], shape: list[Any], known: dict[str, list[Any]]
    ) -> None:
        def message() -> str:
            return (
                f"{self._name}(): {name} has the sizes {shape}, but must have [{', '.join(axes)}] "
                f"where the other arguments give {known}"
            )

        is_open = axes[:1] == ["*"]
        split = len(shape) - len(axes) + is_open
        conditions = [split >= 0 if is_open else split == 0]
        groups = [shape[:split]] * is_open + [[size] for size in shape[split:]]
        for axis, sizes in zip(axes, groups, strict=False):
            if axis != "_":
                expected = [int(axis)] if axis.isdigit() else known.setdefault(axis, sizes)
                conditions += [len(sizes) == len(expected), *map(operator.eq, sizes, expected)]
        for condition in conditions:
            torch._check_value(condition, message)


def without_a_table(function: Callable[..., Any]) -> Callable[..., Any]:
    """Torch before 2.10 has only __dlpack__, which refuses a tensor that requires grad."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        return function(*(a.detach() if isinstance(a, torch.Tensor) else a for a in args), **kwargs)

    return kernel
