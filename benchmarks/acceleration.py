"""Other people's operators with accelerate() and without it, with undo() between the rounds."""

import json
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tools import cxx
from torch_dlpack_ext import accelerate, profile

from . import llama, operators
from .timing import Row, Timer, compare, statement
from .workloads import WORKLOADS, Workload

STEPS = 10


def both_ways(
    name: str, namespaces: tuple[str, ...], timer: Timer, floor: float, rounds: int = 41
) -> Row:
    def warm() -> float:
        timer()  # a route is made at an operator's first call
        return timer()

    def accelerated() -> float:
        with accelerate(namespaces):
            return warm()

    return compare(name, accelerated, warm, floor, rounds)


def run() -> dict[str, list[Row]]:
    def row(name: str, operator: str, floor: float, first: Any = None) -> Row:
        call = operators.call_by_name(
            f"theirs.{operator}", **({} if first is None else {"b": first})
        )
        return both_ways(name, ("theirs",), call, floor)

    library: Any = torch.library.Library("theirs", "FRAGMENT")  # type: ignore[no-untyped-call]
    library.define(f"defined{operators.THREE}")
    library.impl("defined", operators.nothing, "CPU")
    torch.library.custom_op("theirs::custom", operators.nothing, mutates_args=["out"])
    needs_gradient = torch.ones(2, 3, 4, requires_grad=True)
    rows = [
        row("an empty `define` and `impl` operator", "defined", 7),
        row("an empty `torch.library.custom_op`", "custom", 30),
        row("a call that cannot go direct", "defined", 0.92, needs_gradient),
    ]
    return {
        f"`accelerate`, on torch {torch.__version__}": rows,
        f"The boxed route, on torch {torch.__version__}": boxed_rows(),
    }


def boxed_rows() -> list[Row]:
    def row(name: str, operator: str, arguments: str, floor: float, **given: Any) -> Row:
        call = operators.call_by_name(operator, arguments, **given)
        return both_ways(name, ("cpp", "stable", "aten"), call, floor)

    for name in ("cpp_operators", "stable_operators"):
        library = cxx.shared(cxx.ROOT / f"tests/native/{name}.cpp", cxx.torch_flags())
        torch.ops.load_library(library)  # type: ignore[no-untyped-call]
    four, twelve = "a, b, c, 1e-6", "a, b, c, a, b, c, None, 128, 8, 0.125, 30.0, True"
    model, tokens = llama.Logits(llama.small_llama(2, 32)), torch.zeros(1, 4, dtype=torch.int64)
    exported = statement("f(x)", STEPS, f=torch.export.export(model, (tokens,)).module(), x=tokens)
    elsewhere = operators.call_by_name("cpp.four", four)
    return [
        row("an empty C++ operator with four arguments", "cpp.four", four, 2.5),
        row("the same with twelve", "cpp.twelve", twelve, 3),
        row("four arguments, through the stable ABI", "stable.four", four, 2.25),
        row("twelve, through the stable ABI", "stable.twelve", twelve, 2.5),
        row("`aten.add.Tensor(x, y)`", "aten.add.Tensor", "a, b", 1.25),
        row("`aten.view.default(x, shape)`", "aten.view.default", "a, [6, 4]", 1.7),
        both_ways(
            "an exported Llama at hidden size 32",
            ("aten",),
            operators.under(torch.no_grad, exported),
            1.23,
        ),
        row("left to torch: a NumPy float", "cpp.four", "a, b, c, e", 0.9, e=np.float64(1)),
        both_ways("left to torch: another namespace", ("aten",), elsewhere, 0.92),
    ]


def estimated_saving(workload: Workload) -> float:
    """In nanoseconds per step."""

    def once() -> float:
        with profile() as result:
            for _ in range(4 * STEPS):
                workload.step()
        return float(json.loads(result.to_json())["saving_seconds"]) * 1e9 / (4 * STEPS)

    return statistics.median(once() for _ in range(9))


def run_libraries(say: Callable[[str, bool], None]) -> dict[str, list[Row]]:
    """`say` gets a sentence about each estimate of the profile, and whether it is close enough."""
    rows = []
    for name, make in WORKLOADS.items():
        workload = make()
        step = statement("f()", STEPS, f=workload.step)
        rows.append(row := both_ways(name, workload.namespaces, step, workload.floor, rounds=101))
        estimate, saving = estimated_saving(workload), row.peer - row.ours
        words = f"For {name}, the profile estimates {estimate / 1e3:.0f} us of {saving / 1e3:.0f}."
        say(words, abs(estimate - saving) <= saving / 2)
    return {f"`accelerate` on real libraries, on torch {torch.__version__}": rows}
