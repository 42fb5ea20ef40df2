"""A LazyKernel with a key, and the wrappers that compilers put around tvm-ffi functions."""

import sys
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support import multiply_add
from support.operators import define, python_frames_of
from torch_dlpack_ext import LazyKernel, explain

X = torch.arange(6.0).reshape(2, 3)
THREE = "(Tensor a, Tensor b, Tensor c) -> Tensor"


def recording(key):
    """Its kernels return the key that they were loaded for."""
    loads = []

    def load(*values):
        loads.append(values)
        return lambda x, y, flag, k: repr(values)

    schema = "(Tensor x, Tensor? y=None, bool flag=False, *, int k=-1) -> str"
    return define(LazyKernel(load, key), schema=schema, shapes={"x": "*rows 2*d"}), loads


def test_each_key_loads_once_and_gets_its_own_kernel(route):
    operator, loads = recording(["x.dtype", "y.dtype", "d", "flag", "k"])
    keys = [
        (dtype, other, d, flag, k)
        for dtype in (torch.uint8, torch.half)
        for other in (None, torch.uint8)
        for d in (0, 1, 64)
        for flag in (False, True)
        for k in (-1, 2**40)
    ]
    for rows in (1, 3):
        for key in keys:
            dtype, other, d, flag, k = key
            y = other and torch.ones(1, dtype=other)
            assert route(operator)(torch.ones(rows, 2 * d, dtype=dtype), y, flag, k=k) == repr(key)
    assert loads == keys
    x = torch.ones(128, dtype=torch.half)
    assert python_frames_of(lambda: operator(x)) == ["<lambda>"]


def test_a_key_may_name_a_dtype_or_a_string(route):
    def load(*values):
        loads.append(values)
        return lambda x, dtype, mode: repr(values)

    schema, loads = '(Tensor x, ScalarType? dtype=None, str mode="é") -> str', []
    operator = define(LazyKernel(load, ["dtype", "mode"]), schema=schema)
    keys = [(d, mode) for d in (None, torch.uint8, torch.int8) for mode in ("é", "", "a", "b" * 99)]
    for key in keys * 2:
        assert route(operator)(X, key[0], f"{key[1]} "[:-1]) == repr(key)
    assert loads == keys and python_frames_of(lambda: operator(X, None, "a")) == ["<lambda>"]


def test_threads_share_the_loads():
    operator, loads = recording("d")
    widths = [at % 10 for at in range(300)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda d: operator(torch.ones(2 * d)), widths))
    assert found == [repr((d,)) for d in widths] and len(loads) == 10


def test_a_refused_call_and_a_trace_load_nothing_and_a_failure_is_tried_again():
    def load(d):
        loads.append(d)
        if len(loads) == 1:
            raise OSError("no compiler")
        return lambda out, x: out.fill_(d)

    loads, shapes = [], {"x": "2*d", "out": "d"}
    schema = "(Tensor(a!) out, Tensor x) -> ()"
    operator = define(LazyKernel(load, "d"), schema=schema, outputs={"out": "x"}, shapes=shapes)
    with pytest.raises(ValueError, match="cannot be"):
        operator(torch.ones(3))
    assert (operator(torch.ones(8, device="meta")).shape, loads) == ((4,), [])
    assert "not been loaded" in explain(operator, torch.ones(4)).reason
    with pytest.raises(OSError, match="no compiler"):
        operator(torch.ones(4))
    assert (operator(torch.ones(4)).tolist(), loads) == ([2, 2], [2, 2])


def test_a_tvm_ffi_function_is_picked_without_python():
    operator = define(LazyKernel(lambda dtype: multiply_add(), "a.dtype"), schema=THREE)
    assert torch.equal(operator(X, X, X), X * X + X)
    assert python_frames_of(lambda: operator(X, X, X)) == []
    assert explain(operator, X, X, X).reason == "nothing needs the dispatcher"


@pytest.mark.parametrize("requires_grad", [False, True])
def test_explain_speaks_of_the_kernel_for_this_key(requires_grad):
    def reason(d):
        x = torch.ones(d, requires_grad=requires_grad)
        return explain(operator, x, x, x).reason

    kernel = LazyKernel(lambda d: Negating() if d == 1 else multiply_add(), "d")
    operator = define(kernel, schema=THREE, shapes={"a": "2*d"})
    for size in (2, 4):
        operator(*torch.ones(3, size))
    assert "called through Python" in reason(2) and "the kernel" not in reason(4)
    assert "not been loaded" in reason(6) and "which 2*d cannot be" in reason(7)


def test_bad_keys():
    with pytest.raises(TypeError, match="has no order; give a list"):
        LazyKernel(print, {"x.dtype", "d"})
    for key in ("x", "x.shape", "*rows", "n"):
        with pytest.raises(ValueError, match=r"in its key; use one of \['d', 'x.dtype'"):
            recording(key)
    for key in (3, [torch.half]):
        with pytest.raises(TypeError, match="give names"):
            LazyKernel(print, key)
    with pytest.raises(ValueError, match="give up to 16"):
        LazyKernel(print, ["d"] * 17)
    with pytest.raises(TypeError, match="give the LazyKernel to custom_op"):
        LazyKernel(print, "d")(X)


class Holder:
    def __tvm_ffi_object__(self):
        return multiply_add()


class Negating(Holder):
    def __call__(self, *args):
        return -multiply_add()(*args)


@pytest.mark.parametrize("kernel", [Holder(), LazyKernel(Holder)], ids=["given", "lazy"])
def test_an_object_that_only_stands_for_a_function_is_called_natively(kernel):
    operator = define(kernel, schema=THREE)
    assert torch.equal(operator(X, X, X), X * X + X)
    assert python_frames_of(lambda: operator(X, X, X)) == []


def test_an_unknown_wrapper_keeps_its_own_call(route):
    operator = define(Negating(), schema=THREE)
    assert torch.equal(route(operator)(X, X, X), -(X * X + X))
    reason = explain(operator, X, X, X).reason
    assert "called through Python" in reason and "kernel.__tvm_ffi_object__()" in reason


def from_package(name, **members):
    """Stands in for an object of a compiler that is not installed."""
    return type("Kernel", (), {"__module__": f"{name}.jit", **members})()


def test_an_error_from_a_wrapper_names_the_recipe(route, monkeypatch):
    schema = "(Tensor x) -> ()"
    tilelang = from_package("tilelang", __call__=lambda self, x: [])
    with pytest.raises(RuntimeError, match=r"returned 0 values.*get_exportable_executable"):
        route(define(tilelang, schema=schema))(X)
    with pytest.raises(ValueError, match=r"give schema=.*get_exportable_executable"):
        define(tilelang)
    with pytest.raises(RuntimeError, match=r"launches kernel\[grid\]\(...\) and returns None"):
        route(define(lambda x: from_package("triton"), schema=schema))(X)
    triton = from_package("triton", __call__=print)
    module = types.SimpleNamespace(KernelInterface=type(triton))
    monkeypatch.setitem(sys.modules, "triton.runtime.jit", module)
    with pytest.raises(TypeError, match="has no grid; for Triton"):
        define(triton, schema=schema)
