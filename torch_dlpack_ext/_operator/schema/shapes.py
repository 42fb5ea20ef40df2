"""The declared shapes of a kernel's arguments, from `shapes` or from a typed kernel."""

import dataclasses
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from .named_sizes import NamedSizes
from .shape_text import Axis, Kind, parse_shape
from .signature import Signature

_MOST_REMEMBERED = 256
_MOST_FORMULAS = 64  # NamedSizes::kMostFormulas in dlx/shapes/shape.h


@dataclasses.dataclass(frozen=True)
class Operand:
    name: str
    axes: tuple[Axis, ...]
    parameter: int = -1
    """Among the operator's. An output has none."""
    is_number: bool = False
    """Whether it is an int argument, whose one axis is the name that it gives."""
    is_optional: bool = False

    @property
    def text(self) -> str:
        return " ".join(axis.text for axis in self.axes)


def _names_given_by(inputs: Sequence[Operand]) -> set[int]:
    known: set[int] = set()
    while True:
        settled = [axis for each in inputs for axis in each.axes if axis.is_settled_by(known)]
        grown = known.union(*(axis.root.names for axis in settled))
        if grown == known:
            return known
        known = grown


class Shapes:
    """Any arguments that have their ranks settle every name that an input or an output needs."""

    def __init__(
        self,
        owner: str,
        inputs: Sequence[Operand] = (),
        outputs: Sequence[Operand] = (),
        names: Mapping[str, int] | None = None,
    ) -> None:
        """`owner` is the kernel's name in errors, and `names` is from parse_shape()."""
        self.owner, self.inputs, self.outputs = owner, tuple(inputs), tuple(outputs)
        self._remembered: dict[tuple[Any, ...], dict[str, Any]] = {}
        names = names or {}
        required = [each for each in inputs if not each.is_optional]
        certain = _names_given_by(required)
        self.certain = {name: number for name, number in names.items() if number in certain}
        """The names that every call gives."""
        for operand in (*inputs, *outputs):
            known = _names_given_by([*required, operand]) if operand.is_optional else certain
            for axis in operand.axes:
                if unknown := [n for n, at in names.items() if at in axis.root.names - known]:
                    raise ValueError(
                        f"the shape of {operand.name!r} has the unknown name {unknown[0]!r} in "
                        f"{axis.text}; make it an int argument's, or let it stand in an input that "
                        "is not optional: alone, or as the only new name of a sum or a product"
                    )
        if sum(a.root.kind >= Kind.ADD for each in inputs for a in each.axes) > _MOST_FORMULAS:
            raise ValueError(
                f"the inputs have more than {_MOST_FORMULAS} axes with arithmetic; use _ for some"
            )
        for output in outputs:
            for axis in output.axes:
                if axis.root.kind in (Kind.ANY, Kind.GROUP) and not axis.root.names:
                    raise ValueError(
                        f"the output {output.name!r} has the axis {axis.text}, which gives no "
                        "size; use a name from an input"
                    )

    def match(self, values: Sequence[Any]) -> NamedSizes:
        """`values` are the operator's arguments. Raises where they do not fit."""
        sizes = NamedSizes(self.owner)
        for each in self.inputs:
            value = values[each.parameter]
            if value is None and not each.is_optional:
                raise TypeError(
                    f"{self.owner}(): {each.name} is None, but is not optional; pass a value"
                )
            if value is not None and each.is_number:
                sizes.match_number(each.axes[0], value, each.name)
            elif value is not None:
                sizes.match_shape(each.axes, value.shape, each.name)
        sizes.solve()
        return sizes

    def of_outputs(self, values: Sequence[Any]) -> dict[str, Any]:
        """As match(), and gives each output's shape. A program has few sizes, so they are kept."""
        given = [values[each.parameter] for each in self.inputs]
        key = tuple([getattr(value, "shape", value) for value in given])
        try:
            return self._remembered[key]
        except KeyError:
            is_plain = True
        except TypeError:  # a symbolic size has no hash
            is_plain = False
        sizes = self.match(values)
        shapes = {each.name: sizes.shape_of(each.axes, each.name) for each in self.outputs}
        if is_plain:
            if len(self._remembered) >= _MOST_REMEMBERED:
                self._remembered.clear()
            self._remembered[key] = shapes
        return shapes


def read_shapes(given: Mapping[str, str], signature: Signature, outputs: Sequence[str]) -> Shapes:
    """From custom_op's `shapes`. `signature` is the operator's, which lacks the outputs."""
    tensors = [each.name for each in signature.parameters if each.type.is_one("Tensor")]
    names: dict[str, int] = {}
    parsed = {}
    for name, text in given.items():
        if name not in (*tensors, *outputs):
            raise ValueError(
                f"`shapes` has {name!r}, which is no Tensor argument; "
                f"name one of {[*tensors, *outputs]}"
            )
        start = f"`shapes` gives {name!r} the shape {reprlib.repr(text)}"
        if not isinstance(text, str):
            raise TypeError(f"{start}; give a text such as '*rows 2*d'")
        try:
            parsed[name] = parse_shape(text, names)
        except ValueError as error:
            raise ValueError(f"{start}, but {error}") from None
    inputs = []
    for at, each in enumerate(signature.parameters):
        is_optional = each.type.may_be_none
        if each.name in parsed:
            inputs.append(Operand(each.name, parsed[each.name], at, is_optional=is_optional))
        elif each.name in names and each.type.is_one("int", "SymInt"):
            inputs.append(Operand(each.name, parse_shape(each.name, names), at, True, is_optional))
        elif each.name in names and each.type.base != "Tensor":
            raise ValueError(
                f"`shapes` has the size {each.name!r}, but the argument of that name is no int; "
                "make it one, or rename the size"
            )
    allocated = [Operand(name, parsed[name]) for name in outputs if name in parsed]
    return Shapes(signature.name, inputs, allocated, names)
