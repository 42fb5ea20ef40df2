"""What an operator adds to its tvm-ffi kernel's bare call, for each kind of argument and result."""

from typing import Any

import torch

from torch_dlpack_ext import custom_op

from .operators import THREE, kernels
from .timing import Row, compare, statement

# The type of a result, the kernel in noop_tvm_ffi.cpp that returns one, and the floor.
RESULTS = [
    ("int", "an_int", 0.55),
    ("float", "a_float", 0.55),
    ("bool", "a_bool", 0.55),
    ("str", "a_text", 1.9),
    ("ScalarType", "a_dtype", 0.68),
    ("Device", "a_device", 0.8),
    ("Tensor", "a_tensor", 0.7),
    ("int[]", "two_ints", 5),
    ("(int, int)", "two_ints", 5),
    ("Tensor[]", "two_tensors", 2),
    ("(Tensor, Tensor)", "two_tensors", 2),
    ("int[]", "many_ints", 100),
]


def run() -> dict[str, list[Row]]:
    import tvm_ffi

    nothing, x = tvm_ffi.get_global_func("testing.nop"), torch.ones(2, 3, 4)
    names: dict[str, Any] = {"torch": torch, "x": x, "out": torch.ones(2, 3, 4), "ints": [7] * 1000}
    names["tensors"] = [torch.ones(2, 3, 4) for _ in range(1000)]
    rows: list[Row] = []

    def add(title: str, kernel: Any, schema: str, arguments: str, floor: float) -> None:
        operator = custom_op(f"results::number{len(rows)}", kernel, schema=schema)
        calls = 50 if "1,000" in title else 2000
        # A program wants the items of an array, and an operator returns those.
        code = "[*f({})]" if schema[-1] in "])" and schema[-2:] != "()" else "f({})"
        ours = statement(f"f({arguments})", calls, f=operator, **names)
        bare = statement(code.format(arguments), calls, f=kernel, **names)
        rows.append(compare(title, ours, bare, floor))

    for kind, name, floor in RESULTS:
        title = f"returns `{kind}`" + " of 1,000 items" * (name == "many_ints")
        add(title, kernels()[name], f"(Tensor x) -> {kind}", "x", floor)
    add("takes 1,000 ints", nothing, "(Tensor x, int[] a) -> ()", "x, ints", 0.5)
    add("takes 1,000 tensors", nothing, "(Tensor[] a) -> ()", "tensors", 0.72)
    kinds = ["Tensor", "Tensor", "int", "float", "Tensor?"] * 10
    schema = f"({', '.join(f'{kind} a{at}' for at, kind in enumerate(kinds))}) -> ()"
    add("takes 50 arguments", nothing, schema, "x, x, 1, 0.5, None, " * 10, 0.68)
    three = kernels().three
    custom_op("results::fill", three, schema=THREE, outputs={"out": "x"})
    by_name = statement("torch.ops.results.fill(x, x, out=out)", **names)
    bare = statement("f(out, x, x)", f=three, **names)
    rows.append(compare("`out=` through `torch.ops`", by_name, bare, 0.28))
    return {f"An operator against its own bare call, on torch {torch.__version__}": rows}
