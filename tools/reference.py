"""Writes docs/reference.md from the docstrings. Fails on a public name that has none."""

import textwrap
from collections.abc import Iterator
from typing import Any

import griffe

from .cxx import ROOT

PAGE = ROOT / "docs/reference.md"
MODULES = ("torch_dlpack_ext", "torch_dlpack_ext.conformance")
OPENING = """\
# Reference

<!-- `make reference` writes this page from the docstrings. Edit those. -->

Every public name in Python stands here. For C++, read the comments in
[`typed.h`](../csrc/include/dlx/typed.h), [`nanobind.h`](../csrc/include/dlx/nanobind.h),
[`tvm_ffi.h`](../csrc/include/dlx/tvm_ffi.h), [`libtorch.h`](../csrc/include/dlx/libtorch.h)
and what [`dlx.h`](../csrc/include/dlx/dlx.h) and [`python.h`](../csrc/include/dlx/python.h)
include, or the pages that `make docs` generates from them.
A name that neither has is private."""
_STARS = {griffe.ParameterKind.var_positional: "*", griffe.ParameterKind.var_keyword: "**"}
_WIDTH = 100
_CONSTRUCTED_BY_USERS = ("LazyKernel",)


def _docstring(member: Any) -> Any:
    if not member.has_docstring:
        raise SystemExit(f"error: {member.path} is public, and has no docstring")
    return member.docstring


def _parameters(function: Any) -> Iterator[str]:
    kinds, previous = griffe.ParameterKind, None
    for each in function.parameters:
        if each.name == "self":
            continue
        if previous is kinds.positional_only and each.kind is not previous:
            yield "/"
        if each.kind is kinds.keyword_only and previous not in (each.kind, kinds.var_positional):
            yield "*"
        default = "" if each.default is None or each.kind in _STARS else f" = {each.default}"
        yield f"{_STARS.get(each.kind, '')}{each.name}: {each.annotation}{default}"
        previous = each.kind
    if previous is kinds.positional_only:
        yield "/"


def _signature(name: str, function: Any) -> str:
    parameters = list(_parameters(function))
    result = "" if function.name == "__init__" else f" -> {function.returns}"
    text = f"{name}({', '.join(parameters)}){result}"
    if len(text) > _WIDTH:
        text = "\n".join([f"{name}(", *(f"    {each}," for each in parameters), f"){result}"])
    return text.replace("_typing.", "").replace("_torch.", "torch.")


def _table(heading: str, rows: list[tuple[str, str]]) -> str:
    cells = (f"| `{name}` | {' '.join(text.split())} |" for name, text in rows)
    return "\n".join([f"| {heading} | Meaning |", "|---|---|", *cells])


def _prose(member: Any) -> Iterator[str]:
    for section in _docstring(member).parse("google", warnings=False):
        if section.kind is griffe.DocstringSectionKind.parameters:
            yield _table("Argument", [(each.name, each.description) for each in section.value])
        elif section.kind is griffe.DocstringSectionKind.raises:
            yield _table("Raises", [(each.annotation, each.description) for each in section.value])
        else:
            yield section.value


def _members(heading: str, members: dict[str, Any]) -> Iterator[str]:
    rows = [
        (f"{key}()" if each.is_function else key, _docstring(each).value)
        for key, each in members.items()
        if not key.startswith("_")
    ]
    if rows:
        yield _table(heading, rows)


def _entry(name: str, member: Any) -> Iterator[str]:
    yield f"### {'class ' * member.is_class}`{name}`"
    if member.is_function or name in _CONSTRUCTED_BY_USERS:
        function = member if member.is_function else member["__init__"]
        yield f"```py\n{_signature(name, function)}\n```"
    yield from _prose(member)
    if member.is_class:
        yield from _members("Member", member.all_members)
    elif name == "custom_op":
        result = member.package["_operator.defining.operator.CustomOp"]
        yield from _members("Method of the result", result.members)


def text() -> str:
    loader = griffe.GriffeLoader(search_paths=[ROOT])
    # The package has only stand-ins for the C functions, whose real signatures are in the stub.
    stub = loader.load("_torch_dlpack_ext")["_native"].functions
    parts = [OPENING]
    for path in MODULES:
        module: Any = loader.load(path)
        names = sorted(module.exports, key=lambda name: (name[0].isupper(), name))
        # "class" in a heading keeps the anchors of Profile and profile apart.
        contents = ", ".join(
            f"[`{name}`](#{'class-' * module[name].is_class}{name.lower()})" for name in names
        )
        parts += [
            f"## `{path}`",
            *_prose(module),
            textwrap.fill(contents, _WIDTH, break_on_hyphens=False),
        ]
        parts += [part for name in names for part in _entry(name, stub.get(name, module[name]))]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(text())
