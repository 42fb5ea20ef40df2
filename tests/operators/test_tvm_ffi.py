"""A tvm-ffi function as the kernel gets all that tvm-ffi's own call gives it."""

import contextlib
import gc
import os
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import tvm_ffi

from support import SANITIZED, address_of, echo, multiply_add, probe_kernels, run, same_storage
from support.extras import release
from support.memory import is_mapped, watchable
from support.operators import define, is_direct, python_frames_of, through_dispatcher
from support.special import shrunk
from tools import cxx
from torch_dlpack_ext import LazyKernel, from_dlpack
from torch_dlpack_ext.conformance._raw import Table, resident_bytes

X = torch.arange(6.0).reshape(2, 3)
IS_KNOWN = "UNKNOWN_TVM_FFI" not in os.environ
THREE = "(Tensor a, Tensor b, Tensor c) -> Tensor"


def calling_back(callback, schema, **options):
    tvm_ffi.register_global_func("test.callback", callback, override=True)
    return define(probe_kernels().call_back, schema=schema, **options)


@pytest.mark.parametrize(
    "wrap", [lambda f: f, lambda f: LazyKernel(lambda: f)], ids=["given", "lazy"]
)
def test_no_python_runs(wrap):
    operator = define(wrap(multiply_add()), schema=THREE)
    assert torch.equal(operator(X, X, X), X * X + X)
    assert python_frames_of(lambda: operator(X, X, X)) == []
    assert operator._kernels.by_device[None].tvm.is_native == IS_KNOWN
    assert is_direct(operator, X, X, X)


def test_it_needs_a_schema():
    with pytest.raises(ValueError, match="give schema="):
        define(multiply_add())


def test_the_result_comes_from_our_allocator(route):
    result = route(define(multiply_add(), schema=THREE))(X, X, X)
    assert type(result) is torch.Tensor
    operator = calling_back(lambda _: probe_kernels().allocator(), "(Tensor x) -> int")
    assert route(operator)(X) == Table.of(torch.Tensor).allocate_slot
    assert probe_kernels().allocator() == 0


@pytest.mark.parametrize("releases", [True, False])
def test_the_gil_is_released_as_the_function_says(route, releases):
    function = probe_kernels().holds_gil
    function.release_gil = releases
    assert route(define(function, schema="(Tensor x) -> bool"))(X) is not releases


def plain(value):
    if isinstance(value, tvm_ffi.Tensor | torch.Tensor):
        array = np.from_dlpack(value)
        return array.tolist(), array.strides
    if isinstance(value, tvm_ffi.Array):
        return [plain(item) for item in value]
    return type(value), str(value)


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("Tensor", X.t()[1:]),
        ("Tensor", torch.tensor(3)),
        ("Tensor", torch.ones(0, 2)),
        ("Tensor", torch.arange(128).reshape((2,) * 7)),
        ("Tensor?", None),
        ("Tensor[]", [X, X[1]]),
        ("Tensor?[]", (None, X)),
        ("int", -(2**63)),
        ("int[]", [1, 2]),
        ("float", 0.25),
        ("bool", True),
        ("Scalar", 2),
        ("str", "short"),
        ("str", "longer than a word, with \0 and \u00e9"),
        ("ScalarType", torch.bfloat16),
    ],
)
def test_arguments_arrive_as_in_a_bare_call(route, kind, value):
    seen = []
    schema = f"(Tensor x, {kind} value, *, int last=7) -> ()"
    operator = calling_back(lambda *values: seen.append([*map(plain, values)]), schema)
    probe_kernels().call_back(X, value, 7)
    route(operator)(X, value)
    assert seen[0] == seen[1]


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("(Tensor, Tensor)", (X + 1, X + 2)),
        ("Tensor[]", [X + 1]),
        ("(Tensor, int, str)", (X + 1, 4, "a string on the heap")),
        ("int", 3),
        ("float", 0.5),
        ("bool", False),
        ("str", "text"),
    ],
)
def test_results(route, kind, value):
    result = route(calling_back(lambda _: value, f"(Tensor x) -> {kind}"))(X)
    assert (type(result), repr(result)) == (type(value), repr(value))


def test_a_device_goes_both_ways(route):
    seen = []
    schema = "(Tensor x, Device device, Device[] others) -> Device"
    operator = calling_back(lambda _, *devices: seen.append(devices) or devices[0], schema)
    cpu = torch.device("cpu")
    assert route(operator)(X, cpu, [torch.device("cuda:1")]) == cpu
    assert (seen[0][0], [*seen[0][1]]) == (tvm_ffi.device("cpu"), [tvm_ffi.device("cuda", 1)])


@pytest.mark.parametrize("name", ["bfloat16", "bool", "float8_e4m3fn", "float4_e2m1fn_x2"])
def test_a_dtype_comes_back_as_from_a_python_kernel(route, name):
    dtype = getattr(torch, name, None) or pytest.skip("this torch lacks it")
    schema = "(Tensor x, ScalarType dtype) -> ScalarType"
    expected = define(lambda _, dtype: dtype, schema=schema)(X, dtype)
    assert route(calling_back(lambda _, dtype: dtype, schema))(X, dtype) == expected


@pytest.mark.skipif(not hasattr(torch.Tag, "inplace"), reason="this torch lacks the tag")
def test_an_in_place_operator_returns_its_very_argument(route):
    options = {"schema": "(Tensor(a!) x) -> Tensor(a!)", "mutates_args": ["x"]}
    options["tags"], x = [torch.Tag.inplace], X.clone()
    operator = define(tvm_ffi.get_global_func("testing.echo"), **options)
    assert route(operator)(x) is x and x._version == 1 and is_direct(operator, x)
    with pytest.raises(RuntimeError, match="first argument"):
        route(calling_back(lambda _: X + 1, **options))(x)


@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize("source", ["lazy clone", "read-only"])
def test_an_input_stays_copy_on_write(route, source, as_list):
    def total(value):
        return float(np.from_dlpack(value[0] if as_list else value).sum())

    array = np.frombuffer(bytes([1, 2, 3]), "u1")
    x = from_dlpack(array) if source == "read-only" else torch._lazy_clone(torch.tensor([2, 4]))
    operator = calling_back(total, f"(Tensor{'[]' * as_list} x) -> float")
    before = address_of(x)
    assert route(operator)([x] if as_list else x) == 6 and address_of(x) == before
    with pytest.raises(RuntimeError, match="may not alias"):
        route(calling_back(lambda value: value, "(Tensor x) -> Tensor"))(x)


def test_a_result_that_torch_can_only_copy(route):
    operator = calling_back(lambda _: np.arange(3)[::-1], "(Tensor x) -> Tensor")
    assert route(operator)(X).tolist() == [2, 1, 0]


@pytest.mark.parametrize("x", [X, X[1], X[:, 1:]], ids=["whole", "row", "strided"])
def test_a_result_that_is_the_input_is_refused(route, x):
    operator = define(tvm_ffi.get_global_func("testing.echo"), schema="(Tensor x) -> Tensor")
    with pytest.raises(RuntimeError, match="alias"):
        route(operator)(x)
    with pytest.raises(RuntimeError, match="alias"):
        route(define(lambda x: echo(x), schema="(Tensor x) -> Tensor"))(x)


@pytest.mark.parametrize("kind", ["ValueError", "IndexError", "MemoryError", "Unheard"])
def test_errors_are_those_of_a_bare_call(route, kind):
    operator = define(probe_kernels().fail, schema="(Tensor x, str kind) -> ()")
    with pytest.raises(Exception, match="from the kernel") as bare:
        probe_kernels().fail(X, kind)
    with pytest.raises(bare.type, match=r"^from the kernel$") as ours:
        route(operator)(X, kind)
    assert ours.type is bare.type


def test_errors_of_a_callback_of_the_arguments_and_of_the_table(route):
    with pytest.raises(KeyError, match="missing"):
        route(calling_back(lambda _: {}["missing"], "(Tensor x) -> ()"))(X)
    with pytest.raises(TypeError, match="Mismatched"):
        route(define(multiply_add(), schema="(Tensor a, int b, Tensor c) -> Tensor"))(X, 1, X)
    with pytest.raises(BufferError, match="0 bytes"):
        route(define(multiply_add(), schema=THREE))(X, X, shrunk(0))


@pytest.mark.linux
@pytest.mark.parametrize("rank", [2, 7])
def test_a_kernel_may_keep_its_tensors(route, rank):
    operator = define(probe_kernels().keep, schema="(Tensor x, Tensor[] others) -> ()")
    tensors = [watchable(torch.full((2,) * rank, value)) for value in (1, 2)]
    addresses = [tensor.data_ptr() for tensor in tensors]
    route(operator)(tensors[1], tensors[:1])
    tensors[1].set_()
    del tensors
    route(define(multiply_add(), schema=THREE))(X, X, X)  # would reuse a borrow's object
    kept = [torch.from_dlpack(tensor) for tensor in probe_kernels().take_kept()]
    assert [(t.shape, t.unique().item()) for t in kept] == [((2,) * rank, 1), ((2,) * rank, 2)]
    assert all(map(is_mapped, addresses))
    del kept
    assert not any(map(is_mapped, addresses))


def test_a_callback_may_keep_a_tensor_and_call_an_operator(route):
    def callback(tensor):
        kept.append(tensor)
        return inner(X, X, X)

    kept, inner, source = (
        [],
        define(multiply_add(), schema=THREE),
        torch.frombuffer(bytearray(4), dtype=torch.float),
    )
    source.owner = set()
    owner = weakref.ref(source.owner)
    assert torch.equal(route(calling_back(callback, "(Tensor x) -> Tensor"))(source), X * X + X)
    del source
    gc.collect()
    assert owner() is not None
    kept.clear()
    assert owner() is None


@pytest.mark.linux
@pytest.mark.parametrize("keeps", [True, False])
def test_the_memory_outlives_a_change_of_the_tensor(route, keeps):
    def callback(tensor):
        source.data = torch.zeros(1)
        assert is_mapped(address)
        kept.extend([tensor] * keeps)

    kept, source = [], watchable(torch.full((1000,), 7.0))
    address = source.data_ptr()
    route(calling_back(callback, "(Tensor x) -> ()"))(source)
    assert is_mapped(address) == keeps
    assert [torch.from_dlpack(each).sum().item() for each in kept] == [7000] * keeps
    kept.clear()
    assert not is_mapped(address)


def test_the_memory_outlives_a_resize_during_the_call(route):
    def callback(tensor):
        source.resize_(1 << 22)
        return float(np.from_dlpack(tensor).sum())

    source = torch.ones(1 << 20)
    assert route(calling_back(callback, "(Tensor x) -> float"))(source) == 1 << 20


def test_a_write_does_not_reach_a_lazy_clones_sibling(route):
    def fill(out):
        torch.from_dlpack(out).fill_(9)

    lazy = torch._lazy_clone(sibling := torch.ones(2))
    route(calling_back(fill, "(Tensor(a!) out) -> ()", mutates_args=["out"]))(lazy)
    assert (lazy.tolist(), sibling.tolist(), same_storage(lazy, sibling)) == ([9, 9], [1, 1], False)


@pytest.mark.skipif(SANITIZED or not IS_KNOWN, reason="too slow")
def test_threads_errors_and_a_million_calls_leak_nothing():
    def work(calls):
        for _ in range(calls):
            operator(X, X, X)
        for _ in range(calls // 100):
            with pytest.raises(ValueError):
                failing(X, "ValueError")

    def on_threads(calls):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, [calls] * 4))
        gc.collect()
        return resident_bytes(), sys.getrefcount(X)

    operator = define(multiply_add(), schema=THREE)
    failing = define(probe_kernels().fail, schema="(Tensor x, str kind) -> ()")
    work(10_000)
    before = on_threads(10_000)
    work(1_000_000)
    after = on_threads(10_000)
    assert after[0] - before[0] < 4 << 20 and after[1] == before[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "variables"),
    [("0.1.9.*", {}), ("0.1.8.post2", {"UNKNOWN_TVM_FFI": 1})],
)
def test_other_releases(version, variables):
    """The first is the oldest that we know. The second stands for an ABI that we do not."""
    variables = {"PYTHONPATH": release(f"apache-tvm-ffi=={version}"), **variables}
    assert (
        version.removesuffix(".*")
        in run(
            sys.executable, "-c", "import tvm_ffi; print(tvm_ffi.__version__)", **variables
        ).stdout
    )
    run(
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-m",
        "not once and not slow",
        __file__,
        cwd=cxx.ROOT,
        **variables,
    )


@pytest.mark.parametrize("number", [2**63 + 5, -(2**63), 2**63 - 1])
def test_a_scalar_beyond_64_bits_fares_as_in_a_bare_call(number):
    def outcome(call):
        seen.clear()
        with contextlib.suppress(OverflowError, RuntimeError):
            call(torch.ones(1), number)
        return [*seen]

    seen = []
    kernel = tvm_ffi.convert(lambda _, value: seen.append(value))
    operator = define(kernel, schema="(Tensor x, Scalar number) -> ()")
    # The dispatcher of an older torch refuses the first number.
    assert outcome(operator) == outcome(through_dispatcher(operator))
    assert outcome(operator) in (outcome(kernel), [] if number >= 2**63 else [number])
