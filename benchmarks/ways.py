"""One empty tvm-ffi kernel with three tensors, called in each way that a user could choose."""

import statistics
from concurrent.futures import ThreadPoolExecutor

import torch

from torch_dlpack_ext import custom_op

from . import operators, slots
from .operators import THREE, call, call_by_name, define
from .timing import ROUNDS, Row

TITLE = (
    f"An empty tvm-ffi kernel with three tensors, on torch {torch.__version__.partition('+')[0]}"
)
OBJECT = "our custom_op, called as op(...)"
BY_NAME = "our custom_op, as torch.ops.ns.op(...)"
BARE = "bare, with our package (not an operator)"
STOCK = "bare, on stock torch (not an operator)"
IMPL = "define and impl, as torch.ops.ns.op(...)"
TORCHS = "torch's custom_op, as torch.ops.ns.op(...)"


def _medians() -> dict[str, float]:
    kernel = operators.kernels().three

    def wrapped(out: torch.Tensor, x: torch.Tensor, y: torch.Tensor) -> None:
        kernel(out, x, y)

    ours = call(define(custom_op, "way", kernel, schema=THREE))
    define(torch.library.custom_op, "way", wrapped)
    operators.define_and_impl("way", THREE, kernel)
    with slots.with_each_table(call(kernel)) as (on_ours, on_torchs):
        # The table that a bare call has set stays for the ways after it.
        timers = {
            OBJECT: ours,
            BY_NAME: call_by_name("benchmark.way_ours"),
            BARE: on_ours,
            STOCK: on_torchs,
            IMPL: call_by_name("benchmark.way"),
            TORCHS: call_by_name("benchmark.way_torch", calls=300),
        }
        rounds = [[timer() for timer in timers.values()] for _ in range(ROUNDS)]
    return dict(zip(timers, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def run() -> dict[str, float]:
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_medians).result()


def rows(times: dict[str, float]) -> dict[str, list[Row]]:
    """From the chart's own figures, so that the two cannot disagree."""
    pairs = [(OBJECT, BARE, 1.12), (BARE, STOCK, 1.3), (BY_NAME, IMPL, 4.1), (BY_NAME, TORCHS, 17)]
    return {TITLE: [Row(f"{a} / {b}", times[a], times[b], floor) for a, b, floor in pairs]}
