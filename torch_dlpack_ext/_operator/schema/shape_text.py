"""Reads a shape in jaxtyping's notation, such as "*rows 2*d". The text is never run as code."""

import dataclasses
import enum
import re
import reprlib
from typing import NamedTuple

LARGEST = 2**63 - 1
MOST_NAMES = 64  # each is a bit in dlx/shapes/shape.h
_MOST_CHARACTERS = 1000
_MOST_TOKENS = 64
_TOKEN = re.compile(r"\w+|//|\S")


class Kind(enum.IntEnum):
    NUMBER = 0
    NAME = 1
    ANY = 2
    GROUP = 3
    ADD = 4
    SUBTRACT = 5
    MULTIPLY = 6
    DIVIDE = 7


# From the loosest binding to the tightest.
_OPERATORS = ({"+": Kind.ADD, "-": Kind.SUBTRACT}, {"*": Kind.MULTIPLY, "//": Kind.DIVIDE})


class Term(NamedTuple):
    kind: Kind
    value: int = 0
    """The number, or that of the name. A group that has no name has -1."""
    names: frozenset[int] = frozenset()
    solvable: frozenset[int] = frozenset()
    """The names that stand once in it, and in no division."""
    left: int = 0
    right: int = 0
    """The operands' positions among the terms of the axis."""


@dataclasses.dataclass(frozen=True)
class Axis:
    text: str
    terms: tuple[Term, ...]

    @property
    def root(self) -> Term:
        return self.terms[-1]

    def is_settled_by(self, known: set[int]) -> bool:
        """Whether a size for it leaves none of its names open."""
        unknown = self.root.names - known
        return len(unknown) <= 1 and unknown <= self.root.solvable


class _AxisParser:
    def __init__(self, text: str, names: dict[str, int]) -> None:
        self._text, self._names = text, names
        self._tokens: list[str] = _TOKEN.findall(text)[::-1]
        self._terms: list[Term] = []

    def read(self) -> Axis:
        text = self._text
        if len(self._tokens) > _MOST_TOKENS:
            raise ValueError(f"an axis has more than {_MOST_TOKENS} parts; simplify it")
        if text == "..." or (text.startswith("*_") and text[1:].isidentifier()):
            self._terms.append(Term(Kind.GROUP, -1))
        elif text.startswith("*") and text[1:].isidentifier():
            self._add_name(Kind.GROUP, text)
        elif text.startswith("_") and text.isidentifier():
            self._terms.append(Term(Kind.ANY))
        else:
            self._read_level(0)
            self._expect("")
        return Axis(text, tuple(self._terms))

    def _take(self) -> str:
        return self._tokens.pop() if self._tokens else ""

    def _expect(self, wanted: str) -> None:
        if (token := self._take()) != wanted:
            raise self._misfit(token)

    def _misfit(self, token: str) -> ValueError:
        problem = f"cannot have {reprlib.repr(token)} there" if token else "ends too early"
        return ValueError(
            f"the axis {reprlib.repr(self._text)} {problem}; put spaces only between axes, and "
            "write each as _, as *name, or with names, numbers, + - * // and brackets"
        )

    def _add_name(self, kind: Kind, name: str) -> None:
        number = self._names.setdefault(name, len(self._names))
        if number >= MOST_NAMES:
            raise ValueError(f"the shapes have more than {MOST_NAMES} names; use _ for some")
        self._terms.append(Term(kind, number, frozenset([number]), frozenset([number])))

    def _read_level(self, level: int) -> None:
        if level == len(_OPERATORS):
            self._read_operand()
            return
        terms = self._terms
        self._read_level(level + 1)
        while self._tokens and self._tokens[-1] in _OPERATORS[level]:
            kind, left = _OPERATORS[level][self._take()], len(terms) - 1
            self._read_level(level + 1)
            a, b = terms[left], terms[-1]
            once = (a.solvable - b.names) | (b.solvable - a.names)
            solvable = frozenset() if kind is Kind.DIVIDE else once
            terms.append(Term(kind, 0, a.names | b.names, solvable, left, len(terms) - 1))

    def _read_operand(self) -> None:
        token = self._take()
        if token == "(":
            self._read_level(0)
            self._expect(")")
        elif token.isascii() and token.isdigit():
            if int(token) > LARGEST:
                raise ValueError(f"{reprlib.repr(token)} overflows 64 bits; use a smaller number")
            self._terms.append(Term(Kind.NUMBER, int(token)))
        elif token.isidentifier() and not token.startswith("_"):
            self._add_name(Kind.NAME, token)
        else:
            raise self._misfit(token)


def parse_shape(text: str, names: dict[str, int]) -> tuple[Axis, ...]:
    """`names` numbers the names of all shapes of one kernel, and gains the new ones."""
    if len(text) > _MOST_CHARACTERS:
        raise ValueError(f"it has more than {_MOST_CHARACTERS} characters; shorten it")
    words: list[str] = []
    for word in text.split():
        if words and words[-1].count("(") > words[-1].count(")"):
            words[-1] += f" {word}"
        else:
            words.append(word)
    axes = tuple(_AxisParser(word, names).read() for word in words)
    if sum(axis.root.kind is Kind.GROUP for axis in axes) > 1:
        raise ValueError("it has more than one *name; keep one")
    return axes
