"""Defining an operator again, overriding it, and calling it at awkward moments."""

import gc
import os
import signal
import threading
import weakref

import pytest
import torch
from torch import Tensor

from support import needs_torch, run_python
from support.operators import define, is_direct
from torch_dlpack_ext import LazyKernel, custom_op

X = torch.ones(2)


def double(x: Tensor) -> Tensor:
    return x * 2


def compiled(function, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=True)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.once)])
def test_a_compiler_sees_the_latest_definition(backend):
    def function(x):
        y = x + 0
        return torch.ops.again.op(y) + y

    def first(x: Tensor, by: int = 1) -> Tensor:
        return x * 0 + by

    def second(x: Tensor, by: int = 10) -> Tensor:
        return x.add_(100) * 0 + by

    for kernel, mutated, expected in ((first, (), 2), (second, ["x"], 111)):
        operator = custom_op("again::op", kernel, mutates_args=mutated)
        operator.register_fake(lambda x, by: torch.empty_like(x))
        assert compiled(function, backend)(X).tolist() == [expected] * 2


def test_all_that_was_kept_of_a_replaced_operator_calls_the_new_one():
    first = custom_op("again::op", double, mutates_args=())
    kept = [first, torch.ops.again.op, torch.ops.again.op.default]
    for factor in (3, 4):
        schema = "(Tensor x) -> Tensor"
        custom_op("again::op", lambda x, f=factor: x * f, mutates_args=(), schema=schema)
        assert [each(X)[0] for each in kept] == [factor] * 3
    torch.library.custom_op("again::op", double, mutates_args=())
    assert [each(X)[0] for each in kept] == [2] * 3


def test_a_graph_outlives_its_operator_and_nothing_else_does(route):
    class Held:
        def __call__(self, *args, **kwargs):
            pass

    def make():
        def kernel(out: Tensor, x: Tensor) -> None:
            held[0](torch.mul(x, 2, out=out))

        outputs = {"out": lambda x: held[1]() or x}
        operator = custom_op("again::op", kernel, mutates_args=["out"], outputs=outputs)
        held = [Held() for _ in range(5)]
        formula = held.pop()
        operator.register_autograd(lambda _, g: formula() or g * 2, setup_context=held[2])
        if hasattr(operator, "register_vmap"):
            operator.register_vmap(held[3])
        return route(operator)(x), [*map(weakref.ref, held)], weakref.ref(formula)

    x = X.clone().requires_grad_()
    result, others, formula = make()
    custom_op("again::op", double, mutates_args=())
    gc.collect()
    assert [each() for each in others] == [None] * 4
    result.sum().backward()
    assert x.grad.tolist() == [2, 2]
    del result
    gc.collect(), gc.collect()
    assert formula() is None


def test_registering_during_someones_override_keeps_the_direct_route():
    operator = define(double)
    with torch.library._scoped_library("test", "FRAGMENT") as library:
        library.impl(operator._name, lambda x: x * 7, "CPU")
        operator.register_kernel("cuda", double)
        assert operator(X).tolist() == [7, 7]
    assert operator(X).tolist() == [2, 2] and is_direct(operator, X)


def test_an_overload_that_is_added_later():
    operator = define(double)
    packet = operator._opoverload.overloadpacket
    with torch.library._scoped_library("test", "FRAGMENT") as library:
        library.define(f"{operator._name}.twice(Tensor x, Tensor y) -> Tensor")
        library.impl(f"{operator._name}.twice", lambda x, y: x * 9, "CPU")
        assert (packet(X)[0], packet(X, X)[0]) == (2, 9) and is_direct(packet, X)


@pytest.mark.linux
def test_a_call_from_a_signal_handler_gets_its_own_result():
    def handler(*_):
        seen.add(inner(X))

    # Torch's own conversion has to finish such a result.
    outer = define(lambda x: torch.tensor(1), schema="(Tensor x) -> int")
    inner, seen = define(lambda x: torch.tensor(2), schema="(Tensor x) -> int"), set()
    signal.signal(signal.SIGVTALRM, handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 1e-4, 1e-4)
    results = {outer(X) for _ in range(50_000)}
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    assert (results, seen) == ({1}, {2})


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.linux
def test_a_fork_while_another_thread_loads_a_kernel():
    def load():
        if os.getpid() == parent:
            loading.set()
            forked.wait()
        return double

    parent, loading, forked = os.getpid(), threading.Event(), threading.Event()
    operator = define(LazyKernel(load), schema="(Tensor x) -> Tensor")
    (thread := threading.Thread(target=operator, args=(X,))).start()
    loading.wait()
    if (child := os.fork()) == 0:
        signal.alarm(20)
        os._exit(operator(X).tolist() != [2, 2])
    forked.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


def test_it_may_take_the_place_of_torchs(monkeypatch):
    monkeypatch.setattr(torch.library, "custom_op", custom_op)
    operator = torch.library.custom_op("test::swapped", mutates_args=())(double)
    assert operator(X).tolist() == [2, 2] and is_direct(operator, X)


@needs_torch("2.5")
def test_dynamo_does_not_trace_our_own_functions():
    def backend(module, _):
        return module

    operator = define(double)
    operator.register_autograd(lambda _, gradient: gradient * 2)
    call = torch.compiler.disable(lambda x: operator(x), recursive=False)
    frames = []
    for function in (torch.compiler.disable(double), call):
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        torch.compile(lambda x, f=function: f(x) + 1, backend=backend)(X.clone().requires_grad_())
        frames.append(sum(torch._dynamo.utils.counters["graph_break"].values()))
    assert frames[1] == frames[0]


@pytest.mark.parametrize("as_decorator", [True, False])
def test_a_fakes_source_is_the_line_of_the_definition(as_decorator):
    def fake(x):
        return x.new_empty(torch.library.get_ctx().new_dynamic_size())

    if as_decorator:
        operator = custom_op("test::located", mutates_args=())(double)
    else:
        operator = custom_op("test::located", double, mutates_args=())
    operator.register_fake(fake)
    with pytest.raises(RuntimeError, match=r"test_lifecycle\.py:\d+"):
        operator(X.to("meta"))


@pytest.mark.slow
def test_inductors_disk_cache_follows_an_edit(tmp_path):
    code = """
        import torch, torch_dlpack_ext
        from torch._dynamo.utils import counters
        DTYPE = torch.{}
        outputs = {{"out": lambda x: (x.shape, DTYPE)}}
        @torch_dlpack_ext.custom_op("my::op", mutates_args=["out"], outputs=outputs)
        def op(out: torch.Tensor, x: torch.Tensor) -> None:
            out.copy_(x)
        result = torch.compile(lambda x: op(x) + 1, fullgraph=True)(torch.ones(2))
        print(result.dtype, result.tolist(), counters["inductor"]["fxgraph_cache_hit"])
    """
    printed = [
        run_python(
            code.format(dtype),
            TORCHINDUCTOR_CACHE_DIR=tmp_path,
            TORCHINDUCTOR_FX_GRAPH_CACHE=None,
            TORCHINDUCTOR_AUTOGRAD_CACHE=None,
        ).stdout.strip()
        for dtype in ("float32", "int32", "int32")
    ]
    assert printed == ["torch.float32 [2.0, 2.0] 0", "torch.int32 [2, 2] 0", "torch.int32 [2, 2] 1"]


@pytest.mark.parametrize(
    "fake",
    [
        "lambda x, *, dtype=torch.{}: x.to(dtype)",
        "(DTYPE := torch.{}) and (lambda x: [x.to(DTYPE) for _ in [0]][0])",
        "(DTYPE := torch.{}) and (lambda x: next(x.to(DTYPE) for _ in [0]))",
    ],
)
def test_the_key_of_that_cache_follows_an_edit_of(fake):
    def key_with(dtype):
        operator = custom_op("test::keyed", torch.clone, schema="(Tensor x) -> Tensor")
        operator.register_fake(eval(fake.format(dtype), {"torch": torch}))
        operator(torch.ones(1, device="meta"))
        settings = torch._inductor.config
        is_recent = torch.__version__ >= "2.8"
        return dict(
            settings.unsafe_marked_cacheable_functions
            if is_recent
            else settings.fx_passes_numeric_check
        )

    assert key_with("half") == key_with("half") != key_with("int")


def test_a_second_definition_is_the_one_in_torch_ops():
    for _ in range(2):
        operator = custom_op("test::twice", torch.clone, schema="(Tensor x) -> Tensor")
    assert operator._opoverload is torch.ops.test.twice.default


def test_a_library_that_arrives_after_the_first_operator():
    run_python(
        """
        import os, torch, torch_dlpack_ext as ours
        define = lambda name: ours.custom_op(name, torch.neg, schema="(Tensor x) -> Tensor")
        define("my::early")
        ours.from_dlpack(torch.ones(1))  # loads the library, which must still patch nothing
        assert ours.explain(define("my::disabled"), torch.ones(1)).route == "registered"
        assert "_direct_route" not in vars(torch._ops.OpOverload)
        del os.environ["TORCH_DLPACK_EXT_DISABLE"]
        ours.install()
        late = define("my::late")
        assert ours.explain(late, torch.ones(1, requires_grad=True)).route == "gradient"
        assert ours.status().operators is None
        """,
        TORCH_DLPACK_EXT_DISABLE=1,
    )
