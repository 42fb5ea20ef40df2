"""A no-op kernel with three torch tensors: the kit against other ways to bind one."""

from pathlib import Path
from typing import Any

import torch

import torch_dlpack_ext
from tools import cxx

from . import slots
from .timing import Row, Timer, compare, statement

NATIVE = Path(__file__).parent / "native"


def run() -> dict[str, list[Row]]:
    import tvm_ffi

    torch_dlpack_ext.install(force=True)
    tensors = {name: torch.ones(2, 3, 4) for name in "xyz"}

    def call(function: Any, arguments: str = "x, y, z") -> Timer:
        return statement(f"f({arguments})", 5000, f=function, **tensors)

    kit = cxx.module(NATIVE / "noop_kit.cpp").noop
    nanobind = cxx.nanobind_module(NATIVE / "noop_nanobind.cpp").noop
    pybind11 = cxx.module(NATIVE / "noop_pybind11.cpp", [*cxx.torch_flags(), "-DNDEBUG"]).noop
    three, nine = call(kit), call(kit, "x, y, z, x, y, z, x, y, z")
    rows = [
        compare("nanobind `ndarray`", three, call(nanobind), 10),
        compare("pybind11 torch extension", three, call(pybind11), 2),
        compare("tvm-ffi, on our table", three, call(tvm_ffi.get_global_func("testing.nop")), 2),
        # Under 30 ns where the peer's borrow takes 60.
        compare(
            "each added tensor / the peer's borrow slot",
            lambda: (nine() - three()) / 6,
            slots.loop("borrow", slots.addresses()[1], tensors["x"]),
            2 if slots.HAS_OWN_TABLE else 0,
        ),
    ]
    return {"The kit: a no-op with three tensors": rows}
