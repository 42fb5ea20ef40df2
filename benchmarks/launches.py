"""Triton's launches with accelerate("triton") and without it."""

import json
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from tools import standin
from torch_dlpack_ext import accelerate, profile

from .acceleration import both_ways
from .timing import Row, statement

SCALE = tl.constexpr(2)
TENSORS = "q k v out lse bias pages lengths".split()
SIZES = "rows columns q_row q_head k_row k_head v_row v_head out_row out_head".split()
WHERE = "the stand-in, not a GPU" if standin.is_active() else "a GPU"


@triton.jit
def small(x: Any, out: Any, count: Any, BLOCK: tl.constexpr) -> None:
    at = tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < count) * SCALE, at < count)


# fmt: off
@triton.jit
def large(
    q: Any, k: Any, v: Any, out: Any, lse: Any, bias: Any, pages: Any, lengths: Any,
    rows: Any, columns: Any, q_row: Any, q_head: Any, k_row: Any, k_head: Any, v_row: Any,
    v_head: Any, out_row: Any, out_head: Any, scale: Any, cap: Any, mask: Any,
    CAUSAL: tl.constexpr, DTYPE: tl.constexpr, HEAD: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    tl.store(out, (tl.load(q) * scale).to(DTYPE))
# fmt: on


def _first_wins(launch: Callable[[], None], quantiles: object) -> list[float]:
    return [1.0] * 3


def _row(name: str, floor: float, code: str, calls: int = 300, **names: Any) -> Row:
    timer = statement(code, calls, **names)

    def drained() -> float:
        torch.cuda.synchronize()
        return timer()

    return both_ways(name, ("triton",), drained, floor if standin.is_active() else min(floor, 1))


def run() -> dict[str, list[Row]]:
    configs = [triton.Config({"BLOCK": size}) for size in (16, 32)]
    names: dict[str, Any] = {"small": small, "large": large, "half": tl.float16}
    names["tuned"] = triton.autotune(configs, key=["columns", "HEAD"], do_bench=_first_wins)(large)
    names |= {"x": torch.empty(64, device="cuda"), "pinned": torch.empty(64).pin_memory()}
    keywords = [*(f"{it}=x" for it in TENSORS), *(f"{it}=4096" for it in SIZES)]
    keywords += ["scale=0.5, cap=30.0, mask=None, CAUSAL=True, DTYPE=half, HEAD=64"]
    call = f"[lambda given: (4096 // given['BLOCK'],)]({', '.join(keywords)}"
    rows = [
        _row("four arguments, with a global constant", 5, "small[1,](x, x, 64, 64)", **names),
        _row("25 by keyword, and a grid function", 4, f"large{call}, BLOCK=16)", **names),
        _row("the same under the autotuner", 3, f"tuned{call})", **names),
        _row("left to Triton: a pinned tensor", 1 / 1.03, "small[1,](x, pinned, 64, 64)", **names),
    ]
    return {f"Triton {triton.__version__} on {WHERE}": rows}


def run_libraries(say: Callable[[str, bool], None]) -> dict[str, list[Row]]:
    from support.triton_libraries import LIBRARIES

    rows = []
    for name, (make, floor) in LIBRARIES.items():
        with make() as call, torch.no_grad():
            rows.append(_row(name, floor, "f()", 50, f=call))
            with accelerate("triton"), profile() as seen:
                call()
        kernels = [it for it in json.loads(seen.to_json())["operators"] if it["kind"] == "triton"]
        taken = sum(it["calls"] * it["direct_share"] for it in kernels)
        say(f"{name}: we make {taken:.0f} of {sum(it['calls'] for it in kernels)} launches.", True)
    return {f"Whole calls of Triton libraries on {WHERE}": rows}
