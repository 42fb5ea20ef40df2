"""One empty tvm-ffi kernel with three tensors, called in each way that a user could choose."""

import statistics

import torch

from torch_dlpack_ext import custom_op

from . import operators
from .operators import THREE, call, call_by_name, define
from .timing import ROUNDS, Row, Timer, on_one_core, on_stock_torch

TITLE = (
    f"An empty tvm-ffi kernel with three tensors, on torch {torch.__version__.partition('+')[0]}"
)
OBJECT = "our custom_op, called as op(...)"
BY_NAME = "our custom_op, as torch.ops.ns.op(...)"
BARE = "bare, with our package (not an operator)"
STOCK = "bare, on stock torch (not an operator)"
IMPL = "define and impl, as torch.ops.ns.op(...)"
TORCHS = "torch's custom_op, as torch.ops.ns.op(...)"


def _timer(way: str) -> Timer:
    kernel = operators.kernels().three

    def wrapped(out: torch.Tensor, x: torch.Tensor, y: torch.Tensor) -> None:
        kernel(out, x, y)

    if way in (BARE, STOCK):
        return call(kernel)
    if way == IMPL:
        operators.define_and_impl("way", THREE, kernel)
        return call_by_name("benchmark.way")
    if way == TORCHS:
        define(torch.library.custom_op, "way", wrapped)
        return call_by_name("benchmark.way_torch", calls=300)
    if way == OBJECT:
        return call(define(custom_op, "object", kernel, schema=THREE))
    define(custom_op, "way", kernel, schema=THREE)
    return call_by_name("benchmark.way_ours")


def run() -> dict[str, float]:
    timers = {way: _timer(way) for way in (OBJECT, BARE, BY_NAME)}
    timers |= {way: on_stock_torch(_timer, way) for way in (STOCK, IMPL, TORCHS)}
    with on_one_core():
        rounds = [[timer() for timer in timers.values()] for _ in range(ROUNDS)]
    return dict(zip(timers, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def rows(times: dict[str, float]) -> dict[str, list[Row]]:
    """From the chart's own figures, so that the two cannot disagree."""
    pairs = [
        (OBJECT, BARE, 0.62),
        (OBJECT, TORCHS, 30),
        (BY_NAME, IMPL, 5.5),
        (BY_NAME, TORCHS, 23),
    ]
    return {TITLE: [Row(f"{a} / {b}", times[a], times[b], floor) for a, b, floor in pairs]}
