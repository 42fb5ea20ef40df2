"""Whether a Python function of torch's is one whose work we know how to do in its place.

A function is known by the global and attribute names that its code uses, so a torch that gives it
one more rule almost always changes them. No source is read, which a frozen app would lack.
"""

import zlib
from types import CodeType

# For each function: the digest of each form of it, with the first torch that has that form.
_KNOWN = {
    "__dlpack__": {0xF08E13C0: "2.4", 0x635D8C51: "2.6", 0x9E413D8E: "2.9", 0x19698830: "2.11"},
    "OpOverload.__call__": {0x2AC1B6CB: "2.4", 0xB0845A84: "2.14"},
    "OpOverloadPacket.__call__": {0x8A2A06A2: "2.4"},
    "backend_impl": {
        0x5FCE8855: "2.4",
        0x73512470: "2.6",
        0x123727D3: "2.8",
        0x1C8C0A50: "2.10",
        0xD99BC5FD: "2.13",
    },
    "wrapped_fn": {0x09385948: "2.5"},
    "adinplaceorview_impl": {
        0xAF22BC53: "2.4",
        0x5414DAEC: "2.5",
        0x558F712B: "2.6",
        0x428B0AC3: "2.10",
        0xDCC0BFFD: "2.13",
        0x76A8DA73: "2.14",
    },
    "make_autograd_impl": {
        0x5925D0E2: "2.4",
        0x738E66EB: "2.5",
        0x8D7FE364: "2.7",
        0x228B5D32: "2.8",
        0x9E2F68D9: "2.13",
        0x7CFA22B6: "2.14",
    },
}


def _names_in(code: CodeType) -> set[str]:
    # Each version of Python adds other names with two underscores to a class's body.
    own = {name for name in code.co_names if not name.startswith("__")}
    return own.union(*(_names_in(each) for each in code.co_consts if isinstance(each, CodeType)))


def digest(code: CodeType) -> int:
    return zlib.crc32(" ".join(sorted(_names_in(code))).encode())


def is_known(name: str, function: object) -> bool:
    code = getattr(function, "__code__", None)
    return isinstance(code, CodeType) and digest(code) in _KNOWN[name]
