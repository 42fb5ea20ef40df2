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

import torch_dlpack_ext
from _torch_dlpack_ext import library
from tools import cxx
from torch_dlpack_ext import custom_op

from .conversions import with_methods
from .timing import Row, Timer, compare, on_stock_torch, statement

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
    with mock.patch.object(library, "knows_tvm_ffi", bool):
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


def form_of_call(form: str, how: str) -> Timer:
    """`how` is "ours", "impl" for `define` and `impl`, or "torch" for torch's `custom_op`."""

    def five(out: Any, x: Any, y: Any, first: Any = None, second: Any = None) -> None:
        pass

    more, arguments, given = "", "a, x=b, y=c" if "keywords" in form else "a, b, c", {}
    if "opaque" in form:
        kind, given["layer"] = opaque_argument()
        more, arguments = f", {kind} layer", "a, b, c, layer"
    elif "IntEnum" in form:
        more, arguments, given["m"] = ", SymInt[] shape, int mode", "a, b, c, b.shape, m", Mode.FAST
    elif "subclass" in form:
        given["c"] = Weight(torch.ones(2, 3, 4), requires_grad=False)
    name, kernel = f"form{[*FORMS].index(form)}_{how}", five if more else nothing
    schema = THREE.replace(") ->", f"{more}) ->")
    if how == "impl":
        define_and_impl(name, schema, kernel)
    else:
        make: Define = custom_op if how == "ours" else torch.library.custom_op
        make(f"benchmark::{name}", kernel, mutates_args=["out"], schema=schema)
    context = FORMS[form][1]
    calls = 3000 if context is contextlib.nullcontext else 400
    return under(context, call_by_name(f"benchmark.{name}", arguments, calls, **given))


# The floor of each, and the context around its calls.
FORMS: dict[str, tuple[float, Callable[[], Any]]] = {
    "plain": (6, contextlib.nullcontext),
    "with keywords": (4, contextlib.nullcontext),
    "with a `Parameter` subclass": (5.1, contextlib.nullcontext),
    "with an opaque argument": (6.7, contextlib.nullcontext),
    "with `x.shape` and an `IntEnum`": (7.3, contextlib.nullcontext),
    "under `torch.device(...)`": (8.8, lambda: torch.device("cpu")),
    "under the profiler": (2.7, torch.autograd.profiler.profile),
    "under a dispatch mode / `torch.library.custom_op`": (0.92, Passing),
}


def forms_of_call() -> list[Row]:
    return [
        compare(
            form,
            form_of_call(form, "ours"),
            on_stock_torch(form_of_call, form, "torch" if "custom_op" in form else "impl"),
            floor,
        )
        for form, (floor, _) in FORMS.items()
    ]


def python_no_op(how: Define) -> Timer:
    return call(define(how, "python"))


def mixed_arguments(is_ours: bool) -> Timer:
    kernel = kernels().fourteen
    if is_ours:
        operator = define(custom_op, "fourteen", kernel, schema=FOURTEEN)
    else:
        operator = define_and_impl("fourteen", FOURTEEN, kernel)
    return call(operator, "a, b, c, d, e, f, g, None, 128, 8, 0.125, 30.0, True, 'NHD'")


def run() -> dict[str, list[Row]]:
    three, stock = kernels().three, torch.library.custom_op
    allocating = define(custom_op, "allocating", three, schema=THREE, outputs={"out": "x"})
    x = torch.ones(2, 3, 4)
    rows = [
        compare(
            "Python no-op / `torch.library.custom_op`",
            python_no_op(custom_op),
            on_stock_torch(python_no_op, stock),
            floor=55,
        ),
        compare(
            "with an allocated result / `torch.empty_like` and the bare call",
            call(allocating, "b, c"),
            statement("f(torch.empty_like(x), x, x)", 3000, f=three, torch=torch, x=x),
            floor=1.6,
        ),
        compare(
            "fourteen mixed arguments / `define` and `impl`",
            mixed_arguments(True),
            on_stock_torch(mixed_arguments, False),
            floor=8.4,
        ),
        compare(
            "inside an Inductor graph / `torch.library.custom_op`",
            in_a_graph(custom_op),
            on_stock_torch(in_a_graph, stock),
            floor=14,
        ),
        compare(
            "on an unknown release of tvm-ffi / the bare call",
            with_methods(False, call(on_an_unknown_release(three))),
            with_methods(False, call(three)),
            floor=0.62,
        ),
    ]
    torch_dlpack_ext.install(force=True)
    return {
        f"Operators, on torch {torch.__version__}": rows,
        "Calls through `torch.ops`, against `define` and `impl`": forms_of_call(),
    }
