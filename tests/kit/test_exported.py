"""Typed kernels that are exported as tvm-ffi functions, called bare."""

import re

import numpy as np
import pytest
import torch

from support import run
from support.declared import kernels, kernels_path
from support.extras import require_program
from tools import cxx

pytestmark = pytest.mark.once
X = torch.arange(6.0).reshape(2, 3)
ONES = torch.ones


def test_the_module_needs_neither_python_nor_torch():
    assert not re.search("python|torch|c10", run("readelf", "-d", kernels_path()).stdout)
    assert not re.search(r"\b_?Py", run("nm", "-D", kernels_path()).stdout)


@pytest.mark.parametrize("dtype", [torch.float, torch.half, torch.bfloat16])
def test_variants_optionals_and_rows(dtype):
    x = X.to(dtype)
    assert torch.equal(kernels().affine(x[:, 1:], None, 2), 2 * x[:, 1:])
    assert torch.equal(kernels().affine(x, x[1], 0.5), x / 2 + x[1])


def test_several_outputs_a_size_and_scratch():
    values, total = map(torch.from_dlpack, kernels().head(X, 2, 1))
    assert (values.tolist(), total.tolist()) == ([[1, 2], [4, 5]], 4)


def test_a_caller_without_an_allocator():
    assert np.from_dlpack(kernels().affine(X.numpy(), None, 2)).tolist() == (2 * X).tolist()


def test_the_caller_may_give_the_outputs():
    values, total = torch.empty(2, 2), torch.tensor(0)
    assert kernels().head(values, total, X, 2, 0) is None
    assert (values.tolist(), total.tolist()) == ([[0, 1], [3, 4]], 4)


def test_values_that_are_no_tensors():
    count, flag, text, sizes, limit = kernels().echo(X[0, 0], -3, True, "é" * 20, (4, 5), 1)
    assert (count, flag, text, [*sizes], limit) == (-3, True, "é" * 20, [4, 5], 1.0)
    assert kernels().typed_stream(X) == 0


REFUSALS = [
    ("affine", lambda: (X,), TypeError, "it takes 3 arguments, but got 1"),
    ("affine", lambda: (None, None, 1), TypeError, "x is None, but is not optional"),
    ("affine", lambda: (X, 1, 1), TypeError, "bias has the type int, but must be a tensor"),
    ("affine", lambda: (X, None, "a"), TypeError, "scale has the type "),
    (
        "affine",
        lambda: (X.double(), None, 1),
        TypeError,
        "float32 or float16 or bfloat16",
    ),
    ("affine", lambda: (X, ONES(2), 1), ValueError, "bias has 2 elements on axis 0, but d is 3"),
    ("affine", lambda: (X.t(), None, 1), ValueError, "its last axis must be contiguous"),
    ("affine", lambda: (ONES(2, 4), X, None, 1), ValueError, "y has 4 elements on axis 1"),
    ("affine", lambda: (X.half(), X, None, 1), TypeError, "y has dtype float16, but must have"),
    ("affine", lambda: (ONES(3, 2).t(), X, None, 1), ValueError, "but must be contiguous"),
    ("affine", lambda: (X, X, None, 1), ValueError, "the output y shares memory with x"),
    ("head", lambda: (X, 4, 0), ValueError, "which k+r cannot be"),
    ("head", lambda: (X, 1.5, 0), TypeError, "count has the type float, but must be an int"),
    ("accumulate_", lambda: (X[0, 1:], X[0, :2]), ValueError, "y partly overlaps x"),
    ("accumulate_", lambda: (ONES(0), ONES(0)), RuntimeError, "no elements"),
    ("echo", lambda: (X[0, 0], 2**15, True, "", [], None), ValueError, "count is 32768, which"),
    ("echo", lambda: (X[0, 0], 1, True, "", [0.5], None), TypeError, "sizes has the type float"),
    ("echo", lambda: (X[0, 0], 1, True, "", None, None), TypeError, "sizes is None, but is not"),
    ("only_on_gpu_", lambda: (X[0], ONES(3), 3), ValueError, "where this kernel does not run"),
]


@pytest.mark.parametrize(("name", "make", "kind", "words"), REFUSALS)
def test_an_error_names_the_function_and_the_argument(name, make, kind, words):
    with pytest.raises(kind, match=rf"^{name}\(\): .*{re.escape(words)}"):
        kernels()[name](*make())


def assert_same_bits(actual, expected):
    """Any NaN stands for any other."""
    assert torch.equal(actual.isnan(), expected.isnan())
    left, right = (each[~expected.isnan()].view(torch.uint8) for each in (actual, expected))
    assert torch.equal(left, right)


@pytest.mark.parametrize(("name", "dtype"), [("half", torch.half), ("bfloat16", torch.bfloat16)])
def test_16_bit_floats_convert_as_torchs(name, dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    assert_same_bits(kernels().widen(every), every.float())
    # Rounding changes halfway between two neighbours.
    values = every[every.isfinite()].double().sort().values
    edges = torch.tensor([65520, -65520, 3.3961775e38, 2**-25, torch.inf, torch.nan])
    ties = torch.cat([(values[1:] + values[:-1]) / 2, values, edges]).float().view(torch.int32)
    anywhere = torch.randint(-(2**31), 2**31, (10**5,), dtype=torch.int32)
    floats = torch.cat([ties - 1, ties, ties + 1, anywhere]).view(torch.float)
    assert_same_bits(kernels()[f"to_{name}"](floats), floats.to(dtype))


def test_what_cannot_be_exported_does_not_compile(tmp_path):
    require_program("g++")
    (source := tmp_path / "unit.cpp").write_text(
        "#include <dlx/tvm_ffi.h>\nusing namespace dlx;\n"
        'void f(In<float>, double) {} DLX_EXPORT_KERNEL(f, f, "x", "*");\n'
        'void g(In<float>, void*) {} DLX_EXPORT_KERNEL(g, g, "x", "pointer");\n'
        "Half bits{0x3c00};\n"
    )
    command = ["g++", source, "-fsyntax-only", f"-I{cxx.KIT}", *cxx.tvm_ffi_flags()]
    errors = run(*command, check=False, LD_PRELOAD=None).stderr
    for words in ("give a name, as in", "an exported kernel takes numbers", "deleted function"):
        assert words in errors
