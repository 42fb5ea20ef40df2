"""Reads the declarations that a compiled module carries. They are JSON, and are never run as code.

dlx/shapes/declaration.h writes them. Later releases must keep loading each version of the format.
"""

import dataclasses
import json
import reprlib
from typing import Any

import torch

from .schema_text import check_nesting

VERSION = 1
_ROLES = ("in", "inout", "out", "size")
_STRIDES = ("contiguous", "rows", "any")


@dataclasses.dataclass(frozen=True)
class TypedParameter:
    """A tensor or a size in the signature of a typed kernel."""

    name: str
    role: str
    shape: str
    strides: str = ""
    dtypes: tuple[str, ...] = ()
    """One for each variant of the kernel."""


@dataclasses.dataclass(frozen=True)
class Stored:
    """One operator. All but `name` and `typed` are arguments of custom_op."""

    name: str
    schema: str
    outputs: dict[str, str | torch.dtype]
    shapes: dict[str, str]
    non_differentiable: tuple[str, ...]
    typed: tuple[TypedParameter, ...]


def _damaged(place: str, value: object) -> ValueError:
    return ValueError(
        f'the declarations are damaged at "{place}", which is {reprlib.repr(value)}; '
        "rebuild the module"
    )


def _member(owner: Any, key: str, kind: type, default: object = None) -> Any:
    value = owner.get(key, default) if isinstance(owner, dict) else None
    if type(value) is not kind:
        raise _damaged(key, value)
    return value


def _texts(owner: Any, key: str) -> tuple[str, ...]:
    items = _member(owner, key, list, [])
    if not all(isinstance(item, str) for item in items):
        raise _damaged(key, items)
    return tuple(items)


def _choice(owner: Any, key: str, choices: tuple[str, ...]) -> str:
    if (value := _member(owner, key, str)) not in choices:
        raise _damaged(key, value)
    return str(value)


def dtype_named(name: str) -> torch.dtype | None:
    found = vars(torch).get(name)
    return found if isinstance(found, torch.dtype) else None


def _read_like(like: object) -> str | torch.dtype:
    if isinstance(like, str):
        return like
    if (dtype := dtype_named(name := _member(like, "dtype", str))) is None:
        raise ValueError(f"`outputs` has the dtype {name}, which torch lacks; use another")
    return dtype


def _read_parameter(found: object) -> TypedParameter:
    name, role = _member(found, "name", str), _choice(found, "role", _ROLES)
    shape = _member(found, "shape", str)
    if role == "size":
        return TypedParameter(name, role, shape)
    strides = _choice(found, "strides", _STRIDES)
    return TypedParameter(name, role, shape, strides, _texts(found, "dtypes"))


def _read_operator(found: object) -> Stored:
    shapes = _member(found, "shapes", dict, {})
    typed = tuple(map(_read_parameter, _member(found, "typed", list, [])))
    variants = {len(each.dtypes) for each in typed if each.role != "size"}
    if typed and (len(variants) != 1 or 0 in variants):
        raise _damaged("dtypes", [each.dtypes for each in typed])
    return Stored(
        _member(found, "name", str),
        _member(found, "schema", str),
        {name: _read_like(like) for name, like in _member(found, "outputs", dict, {}).items()},
        {name: _member(shapes, name, str) for name in shapes},
        _texts(found, "non_differentiable"),
        typed,
    )


def read_declarations(text: Any) -> list[Stored]:
    check_nesting(str(text), "the text of the declarations")
    try:
        found = json.loads(text)
    except (TypeError, ValueError):
        raise ValueError(
            f"the declarations are damaged: {reprlib.repr(text)} is no JSON; rebuild the module"
        ) from None
    if (version := _member(found, "version", int)) != VERSION:
        raise ValueError(
            f"the declarations have version {version}, but this release reads {VERSION}; "
            "upgrade torch_dlpack_ext"
        )
    return [_read_operator(each) for each in _member(found, "operators", list)]
