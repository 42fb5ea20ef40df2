"""Builds a tvm-ffi kernel, checks it against torch, and times it with our table and without."""

import os
import statistics
import subprocess
import sys
import timeit
from pathlib import Path

HERE = Path(__file__).parent


def serve() -> None:
    """Answers each line of input with the nanoseconds per call."""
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
    for _ in sys.stdin:
        print(timeit.timeit(lambda: kernel(a, b, c), number=5000) / 5000 * 1e9, flush=True)


def start(disabled: bool) -> "subprocess.Popen[str]":
    """A process for each table, because tvm-ffi keeps the first one that it sees."""
    environment = {**os.environ, "TORCH_DLPACK_EXT_DISABLE": str(int(disabled))}
    command, pipe = [sys.executable, __file__, "--serve"], subprocess.PIPE
    return subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, text=True)


def measure(process: "subprocess.Popen[str]") -> float:
    print(file=process.stdin, flush=True)
    return float(process.stdout.readline() or sys.exit("the kernel failed; see above"))


def main() -> None:
    with start(disabled=False) as ours:
        measure(ours)
        print("multiply_add(a, b, c) returned a torch.Tensor equal to a * b + c")
        with start(disabled=True) as stock:
            turns = [(measure(ours), measure(stock)) for _ in range(100)]
    fast, slow = (statistics.median(times) for times in zip(*turns, strict=True))
    print(f"with our table: {fast:5.0f} ns per call")
    print(f"without:        {slow:5.0f} ns per call ({slow / fast:.1f} times as long)")


if __name__ == "__main__":
    serve() if "--serve" in sys.argv else main()
