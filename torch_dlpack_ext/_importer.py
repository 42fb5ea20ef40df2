"""Tells the two imports that must not start a build from all others."""

import dis
import inspect
import re
import sys
from collections.abc import Iterator
from types import CodeType

_PACKAGE = __name__.partition(".")[0]
_IMPORT_MACHINERY = (_PACKAGE, "importlib", "_frozen_importlib", "_frozen_importlib_external")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
# What stands between import_module's argument and an attribute of its result.
_SKIPPED = ("EXTENDED_ARG", "PRECALL", "CALL")


def is_command_line() -> bool:
    """Whether this import is `python -m torch_dlpack_ext`, whose commands decide about building."""
    if sys.argv[:1] != ["-m"] or len(sys.orig_argv) <= len(sys.argv):
        return False
    module = sys.orig_argv[-len(sys.argv)]
    return module == _PACKAGE or (module.startswith("-") and module.endswith(f"m{_PACKAGE}"))


def _importing_code() -> CodeType | None:
    frame = inspect.currentframe()
    while frame is not None:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _IMPORT_MACHINERY:
            return frame.f_code
        frame = frame.f_back
    return None


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _steps(code: CodeType) -> Iterator[tuple[str, object]]:
    """Operations and their arguments, with Python 3.13's pairs of them taken apart."""
    for each in _with_nested(code):
        for step in dis.get_instructions(each):
            if step.opname.count("FAST") == 2:
                yield from zip(
                    re.findall("(?:LOAD|STORE)_FAST", step.opname), step.argval, strict=True
                )
            elif not step.opname.startswith(_SKIPPED):
                yield step.opname, step.argval


def _names_taken(code: CodeType) -> set[object]:
    """What the code imports from this package, or reads as an attribute of it."""
    names: set[object] = set()
    aliases: set[object] = {_PACKAGE}
    imported: object = None
    follows_package = False
    for operation, argument in _steps(code):
        if operation == "IMPORT_NAME":
            imported = argument
            if str(imported).startswith(f"{_PACKAGE}."):
                names.add(imported)
        if (operation == "IMPORT_FROM" and imported == _PACKAGE) or (
            operation in _ATTRIBUTE_LOADS and follows_package
        ):
            names.add(argument)
        elif operation.startswith("STORE_") and follows_package and isinstance(argument, str):
            aliases.add(argument)
        follows_package = (
            operation.startswith(("LOAD_", "IMPORT_NAME"))
            and isinstance(argument, str)
            and argument in aliases
        )
    return names


def wants_only_headers() -> bool:
    """Whether get_include is all that the importing code uses, as in a kernel's setup.py."""
    code = _importing_code()
    if code is None or not any("get_include" in each.co_names for each in _with_nested(code)):
        return False
    return _names_taken(code) - {"__version__", "__file__"} == {"get_include"}
