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
from .native.triton_kernels import large, small
from .timing import Row, statement

TENSORS = ["q", "k", "v", "out", "lse", "bias", "pages", "lengths"]
SIZES = [
    "rows",
    "columns",
    "q_row",
    "q_head",
    "k_row",
    "k_head",
    "v_row",
    "v_head",
    "out_row",
    "out_head",
]
WHERE = "the stand-in, not a GPU" if standin.is_active() else "a GPU"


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


def library_calls() -> dict[str, tuple[Callable[[], Any], float]]:
    """One forward each, as users call them, with its floor. None needs a kernel of torch's."""
    from fla.ops.gated_delta_rule import fused_recurrent_gated_delta_rule as delta_rule
    from liger_kernel.transformers import functional as liger
    from sageattention import sageattn

    def empty(*shape: int) -> torch.Tensor:
        return torch.empty(shape, device="cuda", dtype=torch.half)

    x, weight, q, gate = empty(4, 1, 2048), empty(2048), empty(4, 1, 4, 64), empty(4, 1, 4)
    return {
        "Liger's RMSNorm": (lambda: liger.liger_rms_norm(x, weight, 1e-6), 1.4),
        "Liger's SwiGLU": (lambda: liger.liger_swiglu(x, x), 1.4),
        "flash-linear-attention's recurrent gated delta rule": (
            lambda: delta_rule(q, q, q, g=gate, beta=gate, output_final_state=True),
            1.4,
        ),
        "SageAttention": (lambda: sageattn(q, q, q, smooth_k=False), 1.4),
    }


def run_libraries(say: Callable[[str, bool], None]) -> dict[str, list[Row]]:
    rows = []
    for name, (call, floor) in library_calls().items():
        with torch.no_grad():
            rows.append(_row(name, floor, "f()", 50, f=call))
            with accelerate("triton"), profile() as seen:
                call()
        kernels = [it for it in json.loads(seen.to_json())["operators"] if it["kind"] == "triton"]
        launches = sum(it["calls"] for it in kernels)
        taken = sum(it["calls"] * it["direct_share"] for it in kernels)
        say(f"{name}: we make {taken:.0f} of {launches} launches.", taken == launches > 0)
    return {f"Whole calls of Triton libraries on {WHERE}": rows}
