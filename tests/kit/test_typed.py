"""Typed kernels, called bare."""

import re
import sys

import numpy as np
import pytest
import torch

from support import (
    FREE_THREADED,
    bytes_of,
    kit_example,
    numbered,
    run,
    run_python,
    typed_example,
    typed_kernels,
)
from support.special import negated
from tools import cxx
from torch_dlpack_ext import custom_op

X = torch.arange(6.0).reshape(2, 3)


@pytest.fixture
def kernels():
    return typed_kernels()


def jax_array(values):
    return pytest.importorskip("jax").numpy.array(np.array(values))


@pytest.mark.parametrize("convert", [torch.clone, torch.nn.Parameter, np.array, jax_array])
@pytest.mark.parametrize("shape", [(8,), (3, 8), (2, 1, 3, 8), (0, 8)])
def test_one_binary_answers_in_the_callers_framework(convert, shape):
    x, weight = torch.randn(shape), torch.randn(8)
    given = convert(x)
    y = typed_example().rmsnorm(given, weight=convert(weight))
    assert type(y) is (torch.Tensor if isinstance(given, torch.Tensor) else type(given))
    expected = torch.nn.functional.rms_norm(x, [8], weight, 1e-6)
    torch.testing.assert_close(torch.tensor(np.asarray(y)), expected)


def test_the_example_has_five_lines_beside_its_arithmetic():
    text = (cxx.ROOT / "examples/typed/rmsnorm.cpp").read_text()
    lines = [line for line in text.splitlines() if re.match(r"[^ /]", line)]
    assert len([line for line in lines if "<cmath>" not in line]) <= 5


@pytest.mark.parametrize("dtype", [torch.float, torch.double])
@pytest.mark.parametrize(
    "view",
    [lambda t: t, lambda t: t[..., ::2], lambda t: t[0].t(), lambda t: t[:, 1], lambda t: t[1, 2]],
    ids=["contiguous", "gaps", "transposed", "rows", "no leading axes"],
)
def test_strides_optionals_and_dtypes(kernels, dtype, view):
    whole = torch.arange(24, dtype=dtype).reshape(2, 3, 4)
    expected, x = whole.clone(), view(whole.clone() * 10)
    bias = torch.arange(x.shape[-1], dtype=dtype)
    assert kernels.add_(view(whole), x) is None
    kernels.add_(view(whole), x, bias, scale=2)
    view(expected).add_(3 * x + bias)
    assert torch.equal(whole, expected)


def test_an_input_may_be_expanded_or_reversed_and_of_another_framework(kernels):
    y = torch.zeros(2, 3)
    kernels.add_(y, torch.ones(3).expand(2, 3))
    kernels.add_(y, X.numpy()[::-1, ::-1])
    assert y.tolist() == [[6, 5, 4], [3, 2, 1]]


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.float8_e4m3fn, torch.bool])
def test_types_that_cpp_lacks(kernels, dtype):
    x = numbered(dtype, 2, 3)
    y = kernels.copy(x)
    assert (y.dtype, y.shape, bytes_of(y)) == (dtype, x.shape, bytes_of(x))


def test_several_outputs_and_a_size_argument(kernels):
    first, count = kernels.head(X, k=np.int64(2))
    assert (first.tolist(), count.shape, count.item()) == ([[0, 1], [3, 4]], (), 4)
    assert kernels.head(X)[0].shape == (2, 1)


def test_scalars(kernels):
    x = torch.tensor(1.0)
    assert kernels.scalars(x, 4, True, "abc", (1, 2)).tolist() == [4, 1, 3, 2, -1]
    assert kernels.scalars(x, 4, False, "", [], 2).tolist() == [4, 0, 0, 0, 2]


def test_the_gil_and_exceptions(kernels):
    assert (kernels.with_gil(X[0]).item(), kernels.without_gil(X[0]).item()) == (True, False)
    with pytest.raises(IndexError, match="no elements"):
        kernels.without_gil(torch.empty(0))


def test_the_cpu_has_no_stream(kernels):
    assert kernels.place(X[0], np.ones(2, "f")) == (1, 0, 0)
    assert kernels.copy_anywhere(X[1], 0).tolist() == [3, 4, 5]


def test_nanobinds_overloads(kernels):
    assert [kernels.rank(each) for each in (X[0], X, 1.5, 2)] == [1, 2, 0, 0]
    with pytest.raises(TypeError, match=r"float32\[_, _\]"):
        kernels.rank(X[None])


def read_only():
    array = np.ones(2, "f")
    array.flags.writeable = False
    return array


class Legacy:
    def __dlpack__(self, stream=None):
        return torch.to_dlpack(torch.ones(2))


ONES = torch.ones
REFUSALS = [
    (
        "add_",
        lambda: (ONES(2, 64), ONES(2, 64), ONES(63)),
        ValueError,
        "bias has 63 elements on axis 0, but d is 64 (from y, axis 1)",
    ),
    (
        "add_",
        lambda: (ONES(2, 3, 4), ONES(3, 2, 4)),
        ValueError,
        "x has the leading sizes (3, 2), but y has (2, 3)",
    ),
    ("add_", lambda: (ONES(()), X), ValueError, "y has shape (), but must have rank 1 or more"),
    ("head", lambda: (X[0],), ValueError, "x has shape (3), but must have rank 2"),
    ("head", lambda: (X, -1), ValueError, "k is -1, but a size must be 0 or more"),
    ("head", lambda: (X, 4), ValueError, "k is too large"),
    ("head", lambda: (X, 2**61), (BufferError, ValueError), ""),
    (
        "fixed",
        lambda: (X.t().contiguous(), X, 2),
        ValueError,
        "x has 2 elements on axis 1, but must have 3",
    ),
    (
        "fixed",
        lambda: (X, X, 2),
        ValueError,
        "square has 3 elements on axis 1, but n is 2 (from square, axis 0)",
    ),
    ("fixed", lambda: (X, ONES(2, 2), 3), ValueError, "n is 3, but n is 2 (from square, axis 0)"),
    (
        "add_",
        lambda: (X.to(torch.float8_e5m2), X),
        TypeError,
        "y has dtype float8_e5m2, but must have float32 or float64",
    ),
    ("add_", lambda: (X.double(), X), TypeError, "x has dtype float32, but must have float64"),
    (
        "head",
        lambda: (X.t(),),
        BufferError,
        "x has shape (3, 2) and strides (1, 3), but must be contiguous",
    ),
    (
        "add_",
        lambda: (ONES(3, 2, 4), ONES(2, 3, 4).transpose(0, 1)),
        BufferError,
        "leading axes cannot count as one",
    ),
    (
        "add_",
        lambda: (ONES(3).expand(2, 3), X),
        BufferError,
        "y has shape (2, 3) and strides (0, 1), so its elements may overlap",
    ),
    ("add_", lambda: (ONES(4).unfold(0, 3, 1), X), BufferError, "may overlap"),
    ("fill_", lambda: (read_only(),), BufferError, "y: "),
    (
        "fill_",
        lambda: (Legacy(),),
        BufferError,
        "y: the kernel writes to it, but the legacy capsule of Legacy cannot say",
    ),
    (
        "fill_",
        lambda: (jax_array(X),),
        BufferError,
        "y: expected a writable tensor, got an immutable",
    ),
    (
        "address",
        lambda: (np.zeros(9, "b")[1:].view("f"),),
        BufferError,
        "x is not aligned to the 4 bytes",
    ),
    ("address", lambda: (negated(),), BufferError, "x: the tensor has the negative bit"),
    ("address", lambda: (X, [1.0]), TypeError, "y: expected an array with __dlpack__"),
    ("copy_on_gpu", lambda: (X[0], 0), ValueError, "x is on cpu:0, where this kernel does not run"),
]


@pytest.mark.parametrize(("name", "make", "kind", "words"), REFUSALS)
def test_an_error_names_the_function_and_the_argument(kernels, name, make, kind, words):
    arguments = make()
    with pytest.raises(kind) as caught:
        getattr(kernels, name)(*arguments)
    assert str(caught.value).startswith(f"{name}(): ") and words in str(caught.value)


def test_a_call_holds_nothing_afterwards(kernels):
    x, y = np.ones((2, 3), "f"), np.ones((2, 4), "f")
    references = sys.getrefcount(x), sys.getrefcount(y)
    kernels.head(x)
    with pytest.raises(ValueError):
        kernels.add_(y, x)
    assert (sys.getrefcount(x), sys.getrefcount(y)) == references


def test_none_for_a_required_tensor(kernels):
    with pytest.raises(TypeError, match=r"^address\(\): x is None, but is not optional"):
        kernels.address(None)


def test_a_fake_tensor_is_refused(kernels):
    with torch._subclasses.FakeTensorMode(), pytest.raises(BufferError, match=r"address\(\): x"):
        kernels.address(torch.ones(2))


def test_other_producers_arrays_can_be_mutated(kernels):
    arrays = [np.ones((2, 3), "f"), kit_example("tiny_array").Array(2, 3)]
    for array in arrays:
        kernels.fill_(array)
        assert np.from_dlpack(array).tolist() == [[7] * 3] * 2
    assert kernels.address(Legacy()) != 0


@pytest.mark.contract
def test_an_input_stays_shared_and_a_mutated_argument_does_not(kernels):
    sibling = X.clone()
    lazy = torch._lazy_clone(sibling)
    assert kernels.address(lazy) == torch._C._data_address(sibling)
    assert torch._C._is_cow_tensor(lazy)
    assert kernels.address(lazy, lazy) == lazy.data_ptr() != torch._C._data_address(sibling)
    kernels.fill_(lazy := torch._lazy_clone(sibling))
    assert (lazy.sum().item(), sibling.tolist()) == (42, X.tolist())


def test_on_stock_torch():
    code = """
        import torch
        from support import typed_kernels
        typed_kernels().add_(y := torch.ones(2), torch.ones(2))
        print(y.tolist(), typed_kernels().head(y[None], 2)[0].tolist())
    """
    assert run_python(code, TORCH_DLPACK_EXT_DISABLE=1).stdout == "[2.0, 2.0] [[2.0, 2.0]]\n"


@pytest.mark.skipif(
    sys.version_info < (3, 12) or FREE_THREADED, reason="nanobind has no stable ABI here"
)
def test_the_stable_abi():
    flags = ["-O0", "-DPy_LIMITED_API=0x030C0000"]
    rmsnorm = cxx.nanobind_module(cxx.ROOT / "examples/typed/rmsnorm.cpp", flags).rmsnorm
    for function, x in (
        (rmsnorm, np.full(2, 3, "f")),
        (rmsnorm, torch.full((2,), 3.0)),
        (custom_op("stable::rmsnorm", rmsnorm), torch.full((2,), 3.0)),
    ):
        y = function(x, x, 0.0)
        assert (type(y), y.tolist()) == (type(x), [3, 3])
    with pytest.raises(ValueError, match="weight has 3 elements on axis 0, but d is 2"):
        rmsnorm(torch.ones(2), torch.ones(3))


@pytest.mark.once
def test_stubs_show_the_constraints(kernels):
    from nanobind.stubgen import StubGen

    generator = StubGen(kernels, include_private=True)
    generator.put(kernels)
    stub = generator.get()
    assert 'y: Annotated[Any, "mutated strided float32|float64[*, d]"]' in stub
    assert "scale: float = 1.0" in stub and "Adds to y." in stub


@pytest.mark.slow
def test_the_kit_is_a_cmake_subproject(tmp_path):
    source = cxx.ROOT / "examples/typed"
    run("cmake", "-S", source, "-B", tmp_path, "-GNinja", f"-DPython_EXECUTABLE={sys.executable}")
    assert "torch/include" not in (tmp_path / "build.ninja").read_text()
    run("cmake", "--build", tmp_path)
    rmsnorm = cxx.load_module("rmsnorm", next(tmp_path.glob("rmsnorm.*.so"))).rmsnorm
    assert rmsnorm(torch.full((2,), 3.0), torch.ones(2), 0).tolist() == [1, 1]
