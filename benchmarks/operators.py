"""custom_op against the other ways to call a kernel that does nothing."""

import contextlib
import enum
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tools import cxx
from torch_dlpack_ext import custom_op
from torch_dlpack_ext._operator.kernels import tvm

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


def call_by_name(name: str, arguments: str = "a, b, c", calls: int = 3000, **given: Any) -> Timer:
    """With the attribute lookups that a program pays too."""
    tensors = {letter: torch.ones(2, 3, 4) for letter in "abc"}
    return statement(f"torch.ops.{name}({arguments})", calls, torch=torch, **tensors | given)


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


def kernels() -> Any:
    import tvm_ffi

    source = Path(__file__).parent / "native/noop_tvm_ffi.cpp"
    return tvm_ffi.load_module(str(cxx.shared(source, cxx.tvm_ffi_flags())))


def define_and_impl(name: str, schema: str, kernel: Any) -> Any:
    _LIBRARY.define(f"{name}{schema}")  # type: ignore[no-untyped-call]
    _LIBRARY.impl(name, kernel, "CPU")  # type: ignore[no-untyped-call]
    return getattr(torch.ops.benchmark, name).default


def on_an_unknown_release(kernel: Any) -> Any:
    with mock.patch.object(tvm, "KNOWN_RELEASES", frozenset()):
        return define(custom_op, "unknown", kernel, schema=THREE)


class Weight(torch.nn.Parameter):
    pass


class Mode(enum.IntEnum):
    FAST = 1


class Passing(TorchDispatchMode):  # type: ignore[no-untyped-call]
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


def opaque_argument() -> tuple[str, object]:
    objects: Any = importlib.import_module("torch._library.opaque_object")
    layer = type("Layer", (objects.CustomClassBase,), {"__module__": "model"})
    objects.register_custom_class(layer, typ="symbolic")
    return objects.get_opaque_type_name(layer), layer()


def under(context: Callable[[], Any], timer: Timer) -> Timer:
    def timed() -> float:
        with context():
            return timer()

    return timed


def forms_of_call() -> list[Row]:
    def five(out: Any, x: Any, y: Any, first: Any = None, second: Any = None) -> None:
        pass

    def define_both(name: str, more: str, kernel: Any) -> None:
        schema = THREE.replace(") ->", f"{more}) ->")
        define(custom_op, name, kernel, schema=schema)
        define_and_impl(f"{name}_peer", schema, kernel)

    def row(title: str, floor: float, name: str = "three", **options: Any) -> Row:
        context = options.pop("context", contextlib.nullcontext)
        peer = options.pop("peer", "peer")
        ours, theirs = (call_by_name(f"benchmark.{name}_{at}", **options) for at in ("ours", peer))
        return compare(title, under(context, ours), under(context, theirs), floor=floor)

    kind, layer = opaque_argument()
    define_both("three", "", nothing)
    define_both("opaque", f", {kind} layer", five)
    define_both("sized", ", SymInt[] shape, int mode", five)
    define(torch.library.custom_op, "three")
    weight = Weight(torch.ones(2, 3, 4), requires_grad=False)
    return [
        row("plain", 4.4),
        row("with keywords", 4, arguments="a, x=b, y=c"),
        row("with a `Parameter` subclass", 5.1, c=weight),
        row("with an opaque argument", 6.7, "opaque", arguments="a, b, c, layer", layer=layer),
        row(
            "with `x.shape` and an `IntEnum`",
            7.3,
            "sized",
            arguments="a, b, c, b.shape, m",
            m=Mode.FAST,
        ),
        row("under `torch.device(...)`", 8.8, context=lambda: torch.device("cpu")),
        row("under the profiler", 2.7, context=torch.autograd.profiler.profile, calls=500),
        row(
            "under a dispatch mode / `torch.library.custom_op`",
            0.92,
            context=Passing,
            peer="torch",
            calls=300,
        ),
    ]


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
            floor=62,
        ),
        compare(
            "with an allocated result / `torch.empty_like` and the bare call",
            call(allocating, "b, c"),
            statement("f(torch.empty_like(x), x, x)", 3000, f=three, torch=torch, x=x),
            floor=1.85,
        ),
        compare(
            "fourteen mixed arguments / `define` and `impl`",
            call(define(custom_op, "fourteen", fourteen, schema=FOURTEEN), mixed),
            call(define_and_impl("fourteen", FOURTEEN, fourteen), mixed),
            floor=8.4,
        ),
        compare(
            "inside an Inductor graph / `torch.library.custom_op`",
            in_a_graph(custom_op),
            in_a_graph(stock),
            floor=14,
        ),
        compare(
            "on an unknown release of tvm-ffi / the bare call",
            call(on_an_unknown_release(three)),
            call(three),
            floor=0.66,
        ),
    ]
    return {
        f"Operators, on torch {torch.__version__}": rows,
        "Calls through `torch.ops`, against `define` and `impl`": forms_of_call(),
    }
