"""The operators that a module declares, loaded from Python and from C++."""

import ctypes

import torch

import torch_dlpack_ext
from tools import cxx

from .kit import NATIVE
from .timing import Row, Timer, compare, statement


def run() -> dict[str, list[Row]]:
    import tvm_ffi

    torch_dlpack_ext.install(force=True)
    path = cxx.shared(NATIVE / "noop_declared.cpp", [f"-I{cxx.KIT}", *cxx.tvm_ffi_flags()])
    module = tvm_ffi.load_module(str(path))
    typed = torch_dlpack_ext.load_operators("noop_python", module).typed
    tensors = {name: torch.ones(2, 3, 4) for name in "xyz"}

    def from_python(function: object) -> Timer:
        return statement("f(x, y, z)", 5000, f=function, **tensors)

    flags = [*cxx.libtorch_flags(), "-DNDEBUG"]
    loops = ctypes.CDLL(str(cxx.shared(NATIVE / "noop_libtorch.cpp", flags)))
    loops.boxed.restype = loops.bare.restype = ctypes.c_double
    loops.load(bytes(path))
    rows = [
        compare(
            "A typed kernel through `load_operators` / the bare call of one that checks nothing",
            from_python(typed),
            from_python(module.plain),
            0.6,
        ),
        compare(
            "From C++ / twice a `TORCH_LIBRARY` kernel's boxed call, plus tvm-ffi's own call",
            lambda: loops.boxed(b"noop_cpp::plain"),
            lambda: 2 * loops.boxed(b"noop_torch::plain") + loops.bare(bytes(path)),
            0.88,
        ),
    ]
    return {"A kernel library: an empty kernel with three tensors": rows}
