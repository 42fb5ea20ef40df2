"""The boxed route, each case against torch's own call, which `operator.__call__` still is."""

import functools
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from support import needs_torch, run_python
from support.operators import python_frames_of
from support.special import Subclass
from tools import cxx
from torch_dlpack_ext import accelerate, explain, profile

aten, X = torch.ops.aten, torch.arange(16.0).view(1, 1, 4, 4)
EVERY_TYPE = (
    "(Tensor x, Tensor? maybe=None, Tensor[]? many=None, Tensor?[]? gaps=None, int n=1, "
    "SymInt s=2, float f=0.5, bool b=False, Scalar a=1, str text='t', int[2] pair=1, "
    "SymInt[]? sizes=None, "
    "float[]? reals=None, bool[]? flags=None, Scalar[]? scalars=None, str[]? texts=None, *, "
    "ScalarType? dtype=None, Layout? layout=None, Device? device=None, "
    "MemoryFormat format=contiguous_format, Generator? generator=None) -> str"
)


@pytest.fixture(autouse=True)
def _accelerated():
    with accelerate("aten", "theirs", "cpp", "stable"):
        yield


@pytest.fixture
def library():
    with torch.library._scoped_library("theirs", "FRAGMENT") as library:
        yield library


def outcome(call, *args, **kwargs):
    try:
        return repr(call(*args, **kwargs))
    except Exception as error:
        return type(error), str(error).partition("\nAt:\n")[0]  # a traceback follows


def route_if_same(operator, *args, **kwargs):
    assert outcome(operator, *args, **kwargs) == outcome(operator.__call__, *args, **kwargs)
    return explain(operator, *args, **kwargs).route


class Shows(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return repr((args, kwargs))


PLAIN = {
    "maybe": [None, X, torch.nn.Parameter(X)],
    "many": [[], [X, X], (X,)],
    "gaps": [[None, X], []],
    "n": [-(2**63), 2**63 - 1],
    "s": [5],
    "f": [2, 2**62 + 1, float("nan")],
    "b": [True],
    "a": [True, 2, 2.0, 2j],
    "text": ["", "größe"],
    "pair": [3, [1, 2], (1, 2, 3), torch.Size([4, 5])],
    "sizes": [[], [1, 2]],
    "reals": [[1, 2.5]],
    "flags": [[True, False]],
    "scalars": [[1, 2.0, True]],
    "texts": [["a", "b"]],
    "dtype": [torch.int8, None],
    "layout": [torch.sparse_coo],
    "device": ["meta", torch.device("cuda", 1)],
    "format": [torch.channels_last],
}
UNUSUAL = [2**63, 2**70, 1.5, True, "nowhere", "\ud800", np.int64(3), torch.tensor(1), object, None]


def test_each_type_reaches_the_dispatcher_as_from_torch(library):
    library.define(f"op{EVERY_TYPE}")
    operator = torch.ops.theirs.op
    with Shows():
        for name, values in PLAIN.items():
            for value in values:
                assert route_if_same(operator, X, **{name: value}) == "boxed", (name, value)
            for value in [*UNUSUAL, *([each] for each in UNUSUAL), range(2), X]:
                route_if_same(operator, X, **{name: value})
        for args, kwargs in [((), {}), ((X,) * 30, {}), ((X,), {"x": X}), ((X,), {"other": 1})]:
            assert route_if_same(operator, *args, **kwargs) == "registered"


def test_no_python_runs_and_results_keep_their_identity():
    x, values, indices = X.clone(), torch.empty(0), torch.empty(0, dtype=torch.int64)
    assert aten.add_.Tensor(x, 1) is x
    assert python_frames_of(functools.partial(aten.add_.Tensor, x, 1)) == []
    first, second = aten.max.dim_max(x, 0, max=values, max_values=indices)
    assert first is values and second is indices
    assert aten.view.default(x, [16])._base is x
    assert type(aten.split.Tensor(x, 1)) is list and aten._assert_async.default(x.sum()) is None
    ones = [torch.Generator().manual_seed(1) for _ in range(2)]
    assert aten.rand.generator([2], generator=ones[0]).equal(torch.rand(2, generator=ones[1]))


@pytest.mark.parametrize("number", [True, 2, 2.5, 1j])
def test_numbers_stand_for_tensors_only_where_torch_allows_it(number):
    for x in (X.half(), X.to(torch.int8), number):
        assert route_if_same(aten.mul.Tensor, x, number) == "boxed"
    assert route_if_same(aten.atan2.default, X, number) == "registered"


def test_errors_keep_their_class_and_words(library):
    for operator, *args in [
        (aten.view.default, X, [5]),
        (aten.select.int, X, 9, 0),
        (aten.linalg_cholesky.default, torch.zeros(2, 2)),
        (aten.mm.default, X[0, 0].to_sparse().bool(), X[0, 0].to("meta")),
        (aten.empty.memory_format, [2**60]),
    ]:
        assert route_if_same(operator, *args) == "boxed"
    library.define("op(Tensor x) -> Tensor")
    assert route_if_same(torch.ops.theirs.op, X) == "boxed"

    class Raises(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            raise error

    seen, error = [], KeyError("mine")
    with pytest.raises(KeyError) as raised, Raises():
        aten.neg.default(X)
    assert raised.value is error and seen == [aten.neg.default]


@pytest.mark.parametrize("trace", [None, lambda *_: None])
def test_a_hooks_exception_passes_as_checkpointing_needs(trace):
    sys.settrace(trace)
    x = X.clone().requires_grad_()
    checkpoint(lambda x: aten.neg(aten.exp(x)), x, use_reentrant=False).sum().backward()
    sys.settrace(None)
    assert x.grad.equal(-X.exp())


def test_overrides_symbolic_sizes_and_later_overloads_are_left_to_torch():
    class Sees(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func

    assert type(aten.neg.default(X.as_subclass(Subclass))) is Subclass
    assert type(aten.cat.default([X, X.as_subclass(Subclass)])) is Subclass
    with Sees():
        assert aten.neg.default(X) is aten.neg.default
    with torch.device("meta"):
        assert route_if_same(aten.zeros.default, [1]) == "registered"
    assert route_if_same(aten.add, X, X) == "boxed"
    assert route_if_same(aten.add, X, X, out=X.clone()) == "registered"
    assert route_if_same(aten.add, "a", "b") == "registered"

    def flatten(x):
        return aten.view.default(x, [x.shape[2] * x.shape[3]])

    from torch.fx.experimental.proxy_tensor import make_fx

    assert make_fx(flatten, tracing_mode="symbolic")(X)(torch.ones(1, 1, 3, 3)).shape == (9,)


@pytest.mark.skipif(not hasattr(torch.Tensor, "refine_names"), reason="no named tensors")
@pytest.mark.filterwarnings("ignore")
def test_named_tensors_are_refused_as_by_torch():
    assert route_if_same(aten.neg.default, torch.ones(1, names=["a"])) == "registered"


def test_autograd_autocast_vmap_and_the_profiler_are_torchs():
    weight = torch.ones(2, 2, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16), torch.profiler.profile() as profiled:
        result = aten.mm.default(weight, weight)
    result.sum().backward()
    assert result.dtype is torch.bfloat16 and weight.grad.tolist() == [[4, 4], [4, 4]]
    assert "aten::mm" in {event.name for event in profiled.events()}
    assert torch.vmap(aten.sum.default)(X[0, 0]).tolist() == [6, 22, 38, 54]


def test_another_thread_runs_during_the_kernel():
    # In place, since freeing a result would release the GIL too.
    negate, x = aten.neg_.default, torch.ones(10_000)
    assert negate(x) is x and explain(negate, x).route == "boxed"
    sys.setswitchinterval(1000)  # so the GIL changes hands only where it is released
    may_run, has_run = threading.Event(), threading.Event()
    threading.Thread(target=lambda: may_run.wait() and has_run.set()).start()
    may_run.set()
    give_up = time.monotonic() + 20
    while not has_run.is_set() and time.monotonic() < give_up:
        negate(x)
    assert has_run.is_set()


def test_threads_with_errors_while_acceleration_comes_and_goes():
    def work(n):
        for _ in range(300):
            assert aten.full.default([1], n).item() == n
            with pytest.raises(IndexError, match=f"got {n + 5}"):
                aten.select.int(X, n + 5, 0)
            accelerate("prims").undo()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_it_follows_later_kernels_and_a_redefinition():
    with torch.library._scoped_library("theirs", "FRAGMENT") as library:
        library.define("op(Tensor x) -> Tensor")
        assert route_if_same(torch.ops.theirs.op, X) == "boxed"
        library.m.impl_t_t("op", "CPU")
        assert torch.ops.theirs.op(X) is X and route_if_same(torch.ops.theirs.op, X) == "boxed"
        library.impl("op", lambda x: x, "CUDA")
        assert torch.ops.theirs.op(X) is X and route_if_same(torch.ops.theirs.op, X) == "boxed"
    with torch.library._scoped_library("theirs", "FRAGMENT") as library:
        library.define("op(Tensor x, int n) -> Tensor")
        assert route_if_same(torch.ops.theirs.op, X, 2) == "boxed"
        library.impl("op", lambda x, n: x * n, "CPU")
        assert route_if_same(torch.ops.theirs.op, X, 2) == "direct"


def load(name):
    torch.ops.load_library(cxx.shared(cxx.ROOT / f"tests/native/{name}.cpp", cxx.torch_flags()))


def test_a_library_that_is_loaded_later_and_its_exceptions():
    load("cpp_operators")
    assert route_if_same(torch.ops.cpp.four, X, X, X, 1) == "boxed"
    for kind in ("invalid", "range", "overflow", "memory", "number", "torch"):
        assert route_if_same(torch.ops.cpp.fail, kind) == "boxed"
    assert outcome(torch.ops.cpp.fail, "invalid")[1] == "invalid"


@needs_torch("2.10")
def test_the_stable_abi():
    load("stable_operators")
    assert route_if_same(torch.ops.stable.measure, X, times=2) == "boxed"
    assert torch.ops.stable.measure(X, times=2) == 32.5


def test_an_exported_and_an_aot_eager_model():
    model = torch.nn.Sequential(
        torch.nn.Conv2d(1, 2, 2), torch.nn.MaxPool2d(2), torch.nn.Flatten(), torch.nn.GELU()
    )
    assert torch.export.export(model, (X,)).module()(X).equal(model(X))
    assert torch.compile(model, backend="aot_eager", fullgraph=True)(X).equal(model(X))


class ForgetsToUnwrap(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


def test_runaway_recursion_raises_where_the_stack_ends_before_pythons_limit():
    endless = torch.Tensor._make_subclass(ForgetsToUnwrap, X)
    assert explain(aten.neg.default, endless).route == "boxed"
    sys.setrecursionlimit(1_000_000)
    threading.stack_size(1 << 20)
    with ThreadPoolExecutor() as pool, pytest.raises(RecursionError):
        pool.submit(aten.neg.default, endless).result()
    assert route_if_same(aten.neg.default, X) == "boxed"


@pytest.mark.parametrize("frames_left", range(4))
def test_an_error_at_pythons_recursion_limit_is_not_raised_again_later(frames_left):
    assert route_if_same(aten.mm.default, X, X) == "boxed"
    errors = []

    def descend():
        """Returns how many frames lie between this call and the limit."""
        try:
            left = descend() + 1
        except RecursionError:
            left = 0
        if left == frames_left:
            try:
                aten.mm.default(X, X)
            except RuntimeError as error:  # torch's, or a RecursionError
                errors[:] = [error]
        return left

    descend()
    assert errors
    # The first profile times the operator through which the route raises its errors.
    with profile() as result:
        aten.neg.default(X)
    assert "aten::neg" in str(result)


@pytest.mark.once
def test_a_daemon_thread_inside_a_kernel_at_exit():
    code = """
        import threading, time, torch, torch_dlpack_ext
        torch_dlpack_ext.accelerate("aten")
        def spin():
            while True:
                torch.ops.aten.neg_.default(x)
        x = torch.ones(1000)
        threading.Thread(target=spin, daemon=True).start()
        time.sleep(0.3)
    """
    assert run_python(code).stderr == ""
