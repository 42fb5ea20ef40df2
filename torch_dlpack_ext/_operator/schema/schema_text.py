"""The text of a schema, and the limits on it that torch's parser lacks."""

import collections
import re
from typing import Any

import torch

MOST_NESTED = 32  # kMostNested in dlx/libtorch/declared_operator.h
_TOKEN = re.compile(r""" "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])*' | . """, re.VERBOSE | re.DOTALL)


def check_nesting(text: str, subject: str) -> None:
    """The parsers of schemas and of JSON recurse, and would overflow the stack.

    A type such as `int[]?[]` is nested without being deep in brackets, so each mark counts too.
    """
    depth = marks = 0
    for found in _TOKEN.finditer(text):
        token = found[0]
        depth += (token in "([{") - (token in ")]}")
        marks = 0 if token == "," else marks + (token in "([{?")
        if max(depth, marks) > MOST_NESTED:
            raise ValueError(f"{subject} is nested more than {MOST_NESTED} deep; flatten it")


def parse_schema(text: str) -> Any:
    """`text` has no name in front."""
    check_nesting(text, "the schema")
    schema = torch.parse_schema(f"kernel{text}")
    for name, count in collections.Counter(each.name for each in schema.arguments).items():
        if count > 1:
            raise ValueError(f"the schema has {count} parameters named {name!r}; rename them")
    return schema


def parameter_texts(schema: str) -> list[str]:
    """As written, since torch prints some defaults in a form that it cannot read."""
    items, depth = [""], 0
    for token in _TOKEN.findall(schema[schema.index("(") + 1 :]):
        depth += (token in "([") - (token in ")]")
        if depth < 0:
            break
        if token == "," and depth == 0:
            items.append("")
        else:
            items[-1] += token
    return [item.strip() for item in items if item.strip() not in ("", "*")]
