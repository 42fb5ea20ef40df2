"""Modules with declarations, and dlx/libtorch.h inside the test's own process."""

import ctypes
import functools
import json

import torch
import tvm_ffi

from support import NATIVE
from tools import cxx

STRICT = ["-O0", "-Wall", "-Wextra", "-Werror"]


def kernels_path():
    flags = [f"-I{cxx.KIT}", *cxx.tvm_ffi_flags(), *STRICT]
    return cxx.shared(NATIVE / "declared_kernels.cpp", flags, [NATIVE / "declared_typed.cpp"])


def kernels():
    return tvm_ffi.load_module(str(kernels_path()))


def listing(*operators):
    return json.dumps({"version": 1, "operators": operators})


def module_declaring(text, function=lambda *_: None):
    """The path of a module with that text. Its functions `e`, `f` and `g` call `function`."""
    path = cxx.shared(NATIVE / "given_declarations.cpp", [*cxx.tvm_ffi_flags(), "-O0"])
    tvm_ffi.load_module(str(path)).declare(text)
    tvm_ffi.register_global_func("test.f", function, override=True)
    return path


def _after_a_good_one(**changes):
    good = {"name": "e", "schema": "(Tensor x) -> ()"}
    return listing(
        good, {"name": "f", "schema": "(Tensor(a!) y, Tensor x, float s) -> ()"} | changes
    )


# What both loaders refuse, with words that both messages have.
DAMAGED = {
    "no operators": (listing(), "declares no operator"),
    "newer": ('{"version":2,"kernels":{}}', "have version 2, but this"),
    "cut off": (_after_a_good_one()[:-9], "damaged.*rebuild the module"),
    "no object": ("[1]", 'damaged at "version"'),
    "no list": ('{"version":1,"operators":{}}', 'damaged at "operators"'),
    "wrong type": (_after_a_good_one(shapes=["n"]), 'damaged at "shapes"'),
    "null": ("null", 'damaged at "version"'),
    "null operator": (listing(None), "damaged at"),
    "null shapes": (_after_a_good_one(shapes=None), 'damaged at "shapes"'),
    "null output": (_after_a_good_one(outputs={"y": None}), "damaged at"),
    "no schema": (_after_a_good_one(schema=None), 'damaged at "schema"'),
    "schema": (_after_a_good_one(schema="(Tensor x"), "cannot define damaged::f"),
    "no function": (_after_a_good_one(name="absent"), "has no function of that name"),
    "twice": (_after_a_good_one(name="e"), "declares e 2 times|already defined"),
    "unknown output": (_after_a_good_one(outputs={"z": "x"}), "`outputs`"),
    "unknown model": (_after_a_good_one(outputs={"y": "s"}), "`outputs`"),
    "unknown dtype": (_after_a_good_one(outputs={"y": {"dtype": "nn"}}), "which torch lacks"),
    "no shape": (_after_a_good_one(outputs={"y": {"dtype": "bool"}}), "give its shape"),
    "bad axis": (_after_a_good_one(shapes={"x": "n+"}), "the axis 'n\\+'"),
    "code": (_after_a_good_one(shapes={"x": "exit(1)"}), "the axis 'exit"),
    "two names": (_after_a_good_one(shapes={"x": "(a b)"}), "the axis '.a b"),
    "two groups": (_after_a_good_one(shapes={"x": "*a *b"}), "keep one"),
    "unknown size": (_after_a_good_one(outputs={"y": "x"}, shapes={"y": "n"}), "the shape of '?y"),
    "float size": (_after_a_good_one(shapes={"x": "s"}), "is no int"),
    "no tensor": (_after_a_good_one(shapes={"z": "n"}), "no Tensor argument"),
    "one name twice": (
        _after_a_good_one(schema="(Tensor(a!) y, Tensor x, Tensor x) -> ()", outputs={"y": "x"}),
        "parameters named '?x",
    ),
    "output twice": (
        _after_a_good_one(schema="(Tensor(a!) y, Tensor y, Tensor x) -> ()", outputs={"y": "x"}),
        "parameters named '?y",
    ),
    "deep schema": (_after_a_good_one(schema="(" * 100_000), "nested more than 32 deep"),
    "deep type": (_after_a_good_one(schema=f"(int{'[]' * 100_000} x) -> ()"), "more than 32 deep"),
    "deep JSON": ("[" * 100_000, "nested more than 32 deep"),
    "not mutated": (_after_a_good_one(non_differentiable=["x"]), "non_differentiable"),
}


class CppError(Exception):
    pass


@functools.cache
def _host():
    flags = [*cxx.libtorch_flags(), *STRICT]
    return ctypes.CDLL(str(cxx.shared(NATIVE / "libtorch_host.cpp", flags)))


def _in_cpp(name, *arguments):
    function = getattr(_host(), name)
    function.restype = ctypes.c_char_p
    if (message := function(*arguments)) is not None:
        raise CppError(message.decode())


def load_in_cpp(namespace, path):
    _in_cpp("load", namespace.encode(), bytes(path))
    return getattr(torch.ops, namespace)


def call_in_cpp(function, tensor):
    """`function` gets the nine arguments of libtorch_host.cpp's call(), and may return a tensor."""
    tvm_ffi.register_global_func("test.called", function, override=True)
    result = torch.empty(0, device="cpu" if tensor.is_meta else tensor.device)
    _in_cpp("call", b"test.called", *(ctypes.c_void_p(each._cdata) for each in (tensor, result)))
    return result
