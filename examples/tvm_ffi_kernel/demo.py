"""Builds a tvm-ffi kernel, checks it against torch, and times it with the package and without.

It never imports torch_dlpack_ext. From torch 2.5 on, `import torch` loads the package by itself.
"""

import os
import statistics
import subprocess
import sys
import timeit
from pathlib import Path

HERE = Path(__file__).parent


def serve() -> None:
    """Answers each line of input, which is a call, with its nanoseconds."""
    import torch
    import tvm_ffi.cpp

    sources, folder = [str(HERE / "kernel.cpp")], str(HERE / "build")
    kernel = tvm_ffi.cpp.load("demo", cpp_files=sources, build_directory=folder).multiply_add
    a, b, c = torch.rand(3, 2, 3, 4)
    result = kernel(a, b, c)
    assert type(result) is torch.Tensor
    torch.testing.assert_close(result, a * b + c)
    names = {"a": a, "b": b, "c": c, "multiply_add": kernel}
    names["nothing"] = tvm_ffi.get_global_func("testing.nop")
    for call in sys.stdin:
        print(timeit.timeit(call, number=5000, globals=names) / 5000 * 1e9, flush=True)


def start(disabled: bool) -> "subprocess.Popen[str]":
    """The variable makes the package leave a process alone."""
    environment = {**os.environ, "TORCH_DLPACK_EXT_DISABLE": str(int(disabled))}
    command, pipe = [sys.executable, __file__, "--serve"], subprocess.PIPE
    return subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, text=True)


def measure(process: "subprocess.Popen[str]", call: str) -> float:
    print(call, file=process.stdin, flush=True)
    return float(process.stdout.readline() or sys.exit("the kernel failed; see above"))


def main() -> None:
    with start(disabled=False) as ours:
        measure(ours, "pass")
        print("multiply_add(a, b, c) returned a torch.Tensor equal to a * b + c")
        with start(disabled=True) as stock:
            for call in ("nothing(a, b, c)", "multiply_add(a, b, c)"):
                turns = [(measure(ours, call), measure(stock, call)) for _ in range(100)]
                fast, slow = (statistics.median(times) for times in zip(*turns, strict=True))
                times = f"{fast:4.0f} ns with the package, {slow:4.0f} without"
                print(f"{call:22}{times} ({slow / fast:.1f} times as long)")


if __name__ == "__main__":
    serve() if "--serve" in sys.argv else main()
