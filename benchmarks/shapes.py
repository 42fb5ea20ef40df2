"""What computed shapes, keyed kernels and compilers' wrappers add to a kernel that does nothing."""

import json
import os
import subprocess
import sys
from typing import Any

import torch

from torch_dlpack_ext import LazyKernel, custom_op

from .operators import THREE, call, define, kernels
from .timing import Row, compare, statement

OUT_LAST = "(Tensor x, Tensor y, Tensor(a!) out) -> ()"


def half_as_wide(x: torch.Tensor, y: torch.Tensor) -> tuple[int, ...]:
    return (*x.shape[:-1], x.shape[-1] // 2)


def run() -> dict[str, list[Row]]:
    import tvm_ffi

    three, x = kernels().three, torch.ones(2, 3, 4)

    def operator(name: str, kernel: Any = three, **options: Any) -> Any:
        return define(custom_op, name, kernel, schema=THREE, **options)

    halving = {"x": "*rows 2*d", "out": "*rows d"}
    lazy = LazyKernel(lambda dtype, d: three, key=["x.dtype", "d"])
    keyed = operator("keyed", lazy, shapes={"x": "*rows d"})
    for width in range(1, 9):
        for dtype in (torch.float32, torch.float16):
            keyed(x, torch.ones(width, dtype=dtype), x)
    rows = [
        compare(
            'a result with a computed shape / `outputs={"out": "x"}`',
            call(operator("computed", outputs={"out": "x"}, shapes=halving), "b, c"),
            call(operator("alike", outputs={"out": "x"}), "b, c"),
            floor=0.8,
        ),
        compare(
            "a function in `outputs` / that function, `new_empty` and the bare call",
            call(operator("described", outputs={"out": half_as_wide}), "b, c"),
            statement("f(x.new_empty(shape(x, x)), x, x)", 3000, f=three, shape=half_as_wide, x=x),
            floor=1.6,
        ),
        compare(
            "a `LazyKernel` keyed by a dtype and a size / the plain function",
            call(keyed),
            call(operator("plain")),
            floor=0.78,
        ),
    ]
    filling, mutating = operator("filling", outputs={"out": "x"}), operator("mutating")
    buffer, plan = torch.ones(2, 3, 4), tvm_ffi.Array(list(range(10)))
    planned = custom_op(
        "bench::planned", lambda x, plan: None, schema="(Tensor x, int[] plan) -> ()"
    )
    rows += [
        compare(
            "`op(x, y, out=buffer)` / `op_(x, y, out=buffer)`, which mutates it",
            statement("f(x, x, out=out)", f=filling, x=x, out=buffer),
            statement(
                "f(x, x, out=out)",
                f=custom_op("bench::last", three, schema=OUT_LAST),
                x=x,
                out=buffer,
            ),
            floor=0.81,
        ),
        compare(
            "the same / `op_(buffer, x, y)`",
            statement("f(x, x, out=out)", f=filling, x=x, out=buffer),
            statement("f(out, x, x)", f=mutating, x=x, out=buffer),
            floor=0.7,
        ),
        compare(
            "a `tvm_ffi.Array` of ten ints / a list",
            statement("f(x, plan)", f=planned, x=x, plan=plan),
            statement("f(x, plan)", f=planned, x=x, plan=[*plan]),
            floor=0.38,
        ),
        without_the_library(),
    ]
    return {f"Shapes, keys and buffers, on torch {torch.__version__}": rows}


def without_the_library() -> Row:
    """In a process of its own, which never loads the library."""
    code = f"import json, {__name__} as it; print(json.dumps(vars(it.against_torchs())))"
    variables = os.environ | {"TORCH_DLPACK_EXT_DISABLE": "1"}
    return Row(**json.loads(subprocess.check_output([sys.executable, "-c", code], env=variables)))


def against_torchs() -> Row:
    def kernel(out: torch.Tensor, x: torch.Tensor, y: torch.Tensor) -> None:
        pass

    def allocating(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        kernel(out := x.new_empty(half_as_wide(x, y)), x, y)
        return out

    shapes = {"x": "*rows 2*d", "y": "*rows 2*d", "out": "*rows d"}
    ours = custom_op("bench::alone", kernel, mutates_args=(), outputs={"out": "x"}, shapes=shapes)
    torchs = torch.library.custom_op("bench::torchs", allocating, mutates_args=())
    timers = [statement("f(x, x)", 1000, f=each, x=torch.ones(2, 3, 4)) for each in (ours, torchs)]
    return compare("`shapes` without our library / torch's `custom_op`", timers[0], timers[1], 0.54)


def run_cute() -> dict[str, list[Row]]:
    """Needs the environment of `make neighbours`."""
    # CuTe DSL compiles for a GPU even where the function has no device code.
    os.environ.setdefault("CUTE_DSL_ARCH", "sm_90a")
    from cutlass import cute

    def nothing(out: cute.Tensor, x: cute.Tensor, y: cute.Tensor) -> None:
        pass

    tensor = cute.runtime.from_dlpack(torch.ones(2, 3, 4), enable_tvm_ffi=True)
    held = cute.compile(cute.jit(nothing), tensor, tensor, tensor, options="--enable-tvm-ffi")
    row = compare(
        "a CuTe DSL function as its user holds it / the plain function inside",
        call(define(custom_op, "cute", held, schema=THREE)),
        call(define(custom_op, "unwrapped", held.__tvm_ffi_object__(), schema=THREE)),
        floor=0.88,
    )
    return {f"Compilers' kernels, on torch {torch.__version__}": [row]}
