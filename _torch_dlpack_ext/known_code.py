"""Whether a Python function of torch's is one whose work we know how to do in its place.

A function is known by the global and attribute names that its code uses, so a torch that gives it
one more rule almost always changes them. No source is read, which a frozen app would lack.
"""

import zlib
from collections.abc import Container
from types import CodeType


def _names_in(code: CodeType) -> set[str]:
    # Each version of Python adds other names with two underscores to a class's body.
    own = {name for name in code.co_names if not name.startswith("__")}
    return own.union(*(_names_in(each) for each in code.co_consts if isinstance(each, CodeType)))


def digest(code: CodeType) -> int:
    return zlib.crc32(" ".join(sorted(_names_in(code))).encode())


def is_known(function: object, digests: Container[int]) -> bool:
    code = getattr(function, "__code__", None)
    return isinstance(code, CodeType) and digest(code) in digests
