"""Builds a tvm-ffi kernel, checks it against torch, and times it with our table and without."""

import os
import subprocess
import sys
import timeit
from pathlib import Path

HERE = Path(__file__).parent


def nanoseconds_per_call() -> float:
    import torch

    import torch_dlpack_ext  # noqa: F401  (from torch 2.5 on, importing torch is enough)

    # isort: split
    import tvm_ffi.cpp

    sources, folder = [str(HERE / "kernel.cpp")], str(HERE / "build")
    kernel = tvm_ffi.cpp.load("demo", cpp_files=sources, build_directory=folder).multiply_add
    a, b, c = torch.rand(3, 2, 3, 4)
    result = kernel(a, b, c)
    assert type(result) is torch.Tensor
    torch.testing.assert_close(result, a * b + c)
    calls = 5000
    return min(timeit.repeat(lambda: kernel(a, b, c), number=calls, repeat=200)) / calls * 1e9


def measure(disabled: bool) -> float:
    """In a process of its own, because tvm-ffi keeps the first table that it sees."""
    environment = {**os.environ, "TORCH_DLPACK_EXT_DISABLE": str(int(disabled))}
    return float(subprocess.check_output([sys.executable, __file__, "--measure"], env=environment))


if __name__ == "__main__":
    if "--measure" in sys.argv:
        print(nanoseconds_per_call())
    else:
        ours, without = measure(disabled=False), measure(disabled=True)
        print("multiply_add(a, b, c) returned a torch.Tensor equal to a * b + c")
        print(f"with our table: {ours:5.0f} ns per call")
        print(f"without:        {without:5.0f} ns per call ({without / ours:.1f} times as long)")
