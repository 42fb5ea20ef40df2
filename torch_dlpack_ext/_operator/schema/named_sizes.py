"""The twin of the kit's NamedSizes, with the same messages, for sizes that may be symbolic."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from .. import torch_internals
from ..torch_internals import spell_size
from .shape_text import LARGEST, Axis, Kind, Term

_OPERATIONS = {
    Kind.ADD: operator.add,
    Kind.SUBTRACT: operator.sub,
    Kind.MULTIPLY: operator.mul,
    Kind.DIVIDE: operator.floordiv,
}


def spell_sizes(sizes: Iterable[Any]) -> str:
    return f"({', '.join(map(spell_size, sizes))})"


class Place(NamedTuple):
    argument: str
    axis: int
    """-1 for an int argument."""

    def spell(self, size: Any) -> str:
        if self.axis < 0:
            return f"{self.argument} is {spell_size(size)}"
        return f"{self.argument} has {spell_size(size)} elements on axis {self.axis}"


class NamedSizes:
    """What one call's arguments say about the named sizes. A misfit raises ValueError."""

    def __init__(self, owner: str) -> None:
        self._owner = owner
        self._known: dict[int, tuple[Any, Place]] = {}
        self._waiting: list[tuple[Axis, Any, Place]] = []

    def __getitem__(self, name: int) -> Any:
        return self._known[name][0]

    def match_number(self, axis: Axis, size: Any, argument: str) -> None:
        place = Place(argument, -1)
        self._check(size >= 0, lambda: f"{place.spell(size)}, but a size must be 0 or more")
        self._match(axis, size, place)

    def match_shape(self, axes: Sequence[Axis], shape: Sequence[Any], argument: str) -> None:
        has_group = any(axis.root.kind is Kind.GROUP for axis in axes)
        fixed, at = len(axes) - has_group, 0
        self._check(
            len(shape) >= fixed if has_group else len(shape) == fixed,
            lambda: (
                f"{argument} has shape {spell_sizes(shape)}, but must have rank {fixed}"
                + " or more" * has_group
            ),
        )
        for axis in axes:
            if axis.root.kind is Kind.GROUP:
                end = at + len(shape) - fixed
                self._match_group(axis, [*shape][at:end], Place(argument, at))
                at = end
            else:
                self._match(axis, shape[at], Place(argument, at))
                at += 1

    def solve(self) -> None:
        """Checks the axes that have arithmetic. Shapes has made sure that each can be settled."""
        while self._waiting:
            waiting, self._waiting = self._waiting, []
            for given in waiting:
                if not (given[0].is_settled_by(set(self._known)) and self._settle(*given)):
                    self._waiting.append(given)
            if len(self._waiting) == len(waiting):
                axis, _, place = next(it for it in waiting if it[0].is_settled_by(set(self._known)))
                self._check_formula(False, axis, place, "has a factor of zero")

    def shape_of(self, axes: Sequence[Axis], output: str) -> list[Any]:
        shape: list[Any] = []
        for axis in axes:
            if axis.root.kind is Kind.GROUP:
                shape += self[axis.root.value]
            else:
                shape.append(self._size_of(axis, Place(output, len(shape))))
        reach = math.prod(max(size, 1) for size in shape if type(size) is int)
        self._check(
            reach <= LARGEST,
            lambda: (
                f"{output} would have shape {spell_sizes(shape)}, which overflows 64 bits; "
                "pass other sizes"
            ),
        )
        return shape

    def _check(self, condition: Any, message: Callable[[], str]) -> None:
        if condition is False:
            raise ValueError(f"{self._owner}(): {message()}")
        if condition is not True:
            torch_internals.check_value(condition, lambda: f"{self._owner}(): {message()}")

    def _check_formula(self, condition: Any, axis: Axis, place: Place, problem: str) -> None:
        self._check(
            condition,
            lambda: (
                f"axis {place.axis} of {place.argument} is {axis.text}, which {problem} here; "
                "pass other sizes"
            ),
        )

    def _match(self, axis: Axis, size: Any, place: Place) -> None:
        kind, value = axis.root.kind, axis.root.value
        if kind is Kind.NAME and value not in self._known:
            self._known[value] = size, place
        elif kind is Kind.NAME:
            known, source = self._known[value]
            origin = source.argument + ("" if source.axis < 0 else f", axis {source.axis}")
            self._check(
                size == known,
                lambda: (
                    f"{place.spell(size)}, but {axis.text} is {spell_size(known)} (from {origin})"
                ),
            )
        elif kind is Kind.NUMBER:
            self._check(size == value, lambda: f"{place.spell(size)}, but must have {value}")
        elif kind is not Kind.ANY:
            self._waiting.append((axis, size, place))

    def _match_group(self, axis: Axis, sizes: list[Any], place: Place) -> None:
        def message() -> str:
            return (
                f"{place.argument} has the {'inner' if place.axis else 'leading'} sizes "
                f"{spell_sizes(sizes)}, but {source.argument} has {spell_sizes(first)}"
            )

        if not axis.root.names:
            return
        first, source = self._known.setdefault(axis.root.value, (sizes, place))
        if first is not sizes:
            self._check(len(sizes) == len(first), message)
            for size, expected in zip(sizes, first, strict=True):
                self._check(size == expected, message)

    def _size_of(self, axis: Axis, place: Place) -> Any:
        size = self._evaluate(axis.root, axis, place)
        self._check_formula(size >= 0, axis, place, f"is {spell_size(size)}")
        return size

    def _apply(self, kind: Kind, a: Any, b: Any, axis: Axis, place: Place) -> Any:
        if kind is Kind.DIVIDE:
            self._check_formula(b != 0, axis, place, "divides by zero")
        result = _OPERATIONS[kind](a, b)
        # A symbolic size is checked when the graph runs, which spares it a guard.
        if type(result) is int:
            self._check_formula(abs(result) <= LARGEST, axis, place, "overflows 64 bits")
        return result

    def _evaluate(self, term: Term, axis: Axis, place: Place) -> Any:
        if term.kind <= Kind.NAME:
            return self[term.value] if term.kind is Kind.NAME else term.value
        left, right = (self._evaluate(axis.terms[i], axis, place) for i in (term.left, term.right))
        return self._apply(term.kind, left, right, axis, place)

    def _settle(self, axis: Axis, size: Any, place: Place) -> bool:
        """With an open name, undoes each operation on the way down to it.

        False where a factor of zero hides the name, which another axis may still give.
        """

        def unsolved() -> str:
            return f"{place.spell(size)}, which {axis.text} cannot be; pass a size of that form"

        term, rest = axis.root, size
        if not (unknown := term.names.difference(self._known)):
            expected = self._evaluate(term, axis, place)
            self._check(
                size == expected,
                lambda: f"{place.spell(size)}, but {axis.text} is {spell_size(expected)}",
            )
            return True
        while term.kind is not Kind.NAME:
            left, right = axis.terms[term.left], axis.terms[term.right]
            is_left = unknown <= left.names
            other = self._evaluate(right if is_left else left, axis, place)
            if term.kind is Kind.MULTIPLY:
                if torch_internals.is_known(other == 0):
                    return False
                self._check_formula(other != 0, axis, place, "has a factor of zero")
                self._check(rest % other == 0, unsolved)
                rest = rest // other
            elif term.kind is Kind.ADD:
                rest = self._apply(Kind.SUBTRACT, rest, other, axis, place)
            else:
                rest = self._apply(Kind.ADD if is_left else Kind.SUBTRACT, other, rest, axis, place)
            term = left if is_left else right
        self._check(rest >= 0, unsolved)
        self._known[term.value] = rest, place
        return True
