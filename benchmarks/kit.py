"""A no-op kernel with three torch tensors: the kit against other ways to bind one."""

import os
import subprocess
import timeit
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
    typed = cxx.nanobind_module(NATIVE / "noop_typed.cpp").noop
    operator = torch_dlpack_ext.custom_op("benchmark::typed", typed)
    nop = tvm_ffi.get_global_func("testing.nop")
    three, nine = call(kit), call(kit, "x, y, z, x, y, z, x, y, z")
    rows = [
        compare("pybind11 torch extension", three, call(pybind11), 2.5),
        compare("tvm-ffi, with our package", three, call(nop), 2.2),
        compare(
            "each added tensor / the peer's borrow slot",
            lambda: (nine() - three()) / 6,
            slots.loop("borrow", slots.addresses()[1], tensors["x"]),
            2.6 if slots.HAS_OWN_TABLE else 0,
        ),
    ]
    typed_rows = [
        compare("tvm-ffi, with our package", call(typed), call(nop), 1.4),
        compare("pybind11 torch extension", call(typed), call(pybind11), 1.55),
        compare("as an operator / its own bare call", call(operator), call(typed), 0.53),
    ]
    for protocol, setup, floor in ((False, "stock torch", 62), (True, "our native methods", 3.6)):
        torch_dlpack_ext.uninstall()
        torch_dlpack_ext.install(protocol=protocol)
        typed_rows.append(
            compare(f"nanobind `ndarray`, on {setup}", call(typed), call(nanobind), floor)
        )
    return {
        "The kit: a no-op with three tensors": rows,
        "A typed no-op with three tensors and checked sizes": typed_rows,
        "Compiling the RMSNorm example": [compile_times()],
    }


def compile_times() -> Row:
    def timer(*arguments: object) -> Timer:
        command = ["c++", "-O2", "-shared", "-fPIC", *map(str, arguments), "-o", os.devnull]
        return lambda: timeit.timeit(lambda: subprocess.run(command, check=True), number=1)

    runtime = cxx.package_dir("nanobind") / "src/nb_combined.cpp"
    ours = timer(cxx.ROOT / "examples/typed/rmsnorm.cpp", runtime, *cxx.nanobind_flags())
    peer = timer(NATIVE / "rmsnorm_torch.cpp", *cxx.torch_flags())
    row = compare("with nanobind's runtime / as a torch extension", ours, peer, 2, rounds=1)
    row.unit = "s"
    return row
