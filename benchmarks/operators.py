"""custom_op against the other ways to call a kernel that does nothing."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from tools import cxx
from torch_dlpack_ext import custom_op

from .timing import Row, Timer, compare, statement

THREE = "(Tensor(a!) out, Tensor x, Tensor y) -> ()"
FOURTEEN = (
    "(Tensor(a!) out, Tensor q, Tensor k, Tensor v, Tensor pages, Tensor lengths, Tensor? bias, "
    "Tensor? mask, int window, int heads, float scale, float cap, bool causal, str layout) -> ()"
)
GRAPH_LENGTHS = (10, 110)
_LIBRARY = torch.library.Library("benchmark", "FRAGMENT")  # type: ignore[no-untyped-call]
Define = Callable[..., Any]


def nothing(out: torch.Tensor, x: torch.Tensor, y: torch.Tensor) -> None:
    pass


def define(how: Define, name: str, kernel: Any = nothing, **options: Any) -> Any:
    name = f"benchmark::{name}_{'ours' if how is custom_op else 'torch'}"
    return how(name, kernel, **{"mutates_args": ["out"], **options})


def call(function: Any, arguments: str = "a, b, c", calls: int = 3000) -> Timer:
    tensors = {name: torch.ones(2, 3, 4) for name in "abcdefg"}
    return statement(f"run({arguments})", calls, run=function, **tensors)


def in_a_graph(how: Define) -> Timer:
    """The difference between two lengths leaves out what a graph itself costs."""
    operator = define(how, "compiled")

    def compiled(length: int) -> Timer:
        def chain(out: torch.Tensor, x: torch.Tensor, y: torch.Tensor) -> None:
            for _ in range(length):
                operator(out, x, y)

        timer = call(torch.compile(chain, fullgraph=True), calls=30)
        timer()
        return timer

    short, long = map(compiled, GRAPH_LENGTHS)
    return lambda: (long() - short()) / (GRAPH_LENGTHS[1] - GRAPH_LENGTHS[0])


def forward_and_backward(how: Define) -> Timer:
    """The backward formula calls a second operator, as a real kernel's does."""

    def empty(x: torch.Tensor, y: torch.Tensor, z: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(x)

    forward, backward = (define(how, n, empty, mutates_args=()) for n in ("forward", "backward"))
    forward.register_autograd(lambda _, grad: (backward(grad, grad, grad), None, None))
    x, y, grad = torch.ones(2, 3, 4, requires_grad=True), torch.ones(2, 3, 4), torch.ones(2, 3, 4)
    return statement("f(x, y, y).backward(g)", 200, f=forward, x=x, y=y, g=grad)


def kernels() -> Any:
    import tvm_ffi

    source = Path(__file__).parent / "native/noop_tvm_ffi.cpp"
    return tvm_ffi.load_module(str(cxx.shared(source, cxx.tvm_ffi_flags())))


def define_and_impl(name: str, schema: str, kernel: Any) -> Any:
    _LIBRARY.define(f"{name}{schema}")  # type: ignore[no-untyped-call]
    _LIBRARY.impl(name, kernel, "CPU")  # type: ignore[no-untyped-call]
    return getattr(torch.ops.benchmark, name).default


def run() -> dict[str, list[Row]]:
    three, fourteen, stock = kernels().three, kernels().fourteen, torch.library.custom_op
    allocating = define(custom_op, "allocating", three, schema=THREE, outputs={"out": "x"})
    mixed = "a, b, c, d, e, f, g, None, 128, 8, 0.125, 30.0, True, 'NHD'"
    x = torch.ones(2, 3, 4)
    rows = [
        compare(
            "Python no-op / `torch.library.custom_op`",
            call(define(custom_op, "python")),
            call(define(stock, "python")),
            target=40,
        ),
        compare(
            "tvm-ffi no-op / the bare call",
            call(define(custom_op, "native", three, schema=THREE)),
            call(three),
            target=2,
        ),
        compare(
            "with an allocated result / `torch.empty_like` and the bare call",
            call(allocating, "b, c"),
            statement("f(torch.empty_like(x), x, x)", 3000, f=three, torch=torch, x=x),
            target=2,
        ),
        compare(
            "fourteen mixed arguments / `define` and `impl`",
            call(define(custom_op, "fourteen", fourteen, schema=FOURTEEN), mixed),
            call(define_and_impl("fourteen", FOURTEEN, fourteen), mixed),
            target=8,
        ),
        compare(
            "inside an Inductor graph / `torch.library.custom_op`",
            in_a_graph(custom_op),
            in_a_graph(stock),
            target=3,
        ),
        compare(
            "forward and backward / `torch.library.custom_op`",
            forward_and_backward(custom_op),
            forward_and_backward(stock),
            target=1,
        ),
    ]
    return {f"Operators, on torch {torch.__version__}": rows}
