"""Arithmetic in a typed kernel's axes, rows, scratch memory, and the examples that use them."""

import functools
import re

import numpy as np
import pytest
import torch

from support import run, typed_kernels
from support.extras import require_program
from tools import cxx
from torch_dlpack_ext import custom_op

ONES = torch.ones


@functools.cache
def examples():
    return cxx.nanobind_module(cxx.ROOT / "examples/typed/llm_kernels.cpp", ["-O0"])


def kernel_named(name):
    return getattr(examples(), name, None) or getattr(typed_kernels(), name)


def operator_named(name):
    return custom_op(f"typed_shapes::{name}", kernel_named(name))


def silu_and_mul(x):
    gate, up = x.chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


@pytest.mark.parametrize("dtype", [torch.float, torch.double])
def test_silu_and_mul(dtype):
    whole = torch.randn(2, 3, 12, dtype=dtype)
    for x in (whole, whole[..., 2:10], whole[0, 0], whole[:0]):
        torch.testing.assert_close(examples().silu_and_mul(x), silu_and_mul(x))
    assert np.allclose(examples().silu_and_mul(whole.numpy()), silu_and_mul(whole).numpy())


@pytest.mark.parametrize("dtype", [torch.float, torch.double])
@pytest.mark.parametrize("index", [torch.int32, torch.int64])
@pytest.mark.parametrize("has_key", [True, False])
def test_rotary_on_slices_of_one_projection(dtype, index, has_key):
    qkv, cos_sin = torch.randn(5, 6, 8, dtype=dtype), torch.randn(9, 8, dtype=dtype)
    positions, expected = torch.tensor([8, 0, 3, 3, 1], dtype=index), qkv.clone()
    cos, sin = cos_sin[positions, None].chunk(2, -1)
    first, second = qkv[:, : 4 + has_key].chunk(2, -1)
    turned = [first * cos - second * sin, second * cos + first * sin]
    expected[:, : 4 + has_key] = torch.cat(turned, -1)
    operator_named("rotary_")(positions, qkv[:, :4], qkv[:, 4:5] if has_key else None, cos_sin)
    torch.testing.assert_close(qkv, expected)
    with pytest.raises(ValueError, match="position 9 is not in cos_sin"):
        examples().rotary_(positions + 1, qkv, None, cos_sin)


@pytest.mark.parametrize("k", [0, 3, 7])
def test_top_k_returns_no_scratch(k):
    x = torch.randn(2, 4, 7)
    x[0, 0, 5] = torch.nan
    torch.testing.assert_close(examples().top_k(x, k), tuple(x.topk(k)), equal_nan=True)


def test_a_long_formula_and_scratch_beside_a_returned_number():
    kernels = typed_kernels()
    assert kernels.windows(ONES(10), None, ONES(7), 1, 2).shape == (5,)
    assert kernels.windows(ONES(10), ONES(6), ONES(7), 2, 1).shape == (12,)
    assert kernels.sum_rows(torch.arange(12.0).reshape(3, 4)[:, :2]) == 27
    assert kernels.sum_rows(ONES(4, 3).t()[:, :1]) == 3


def test_an_optional_size():
    for width in (kernel_named("width"), operator_named("width")):
        assert (width(ONES(3), 3), width(ONES(3)), width(ONES(3), None)) == (3, -1, -1)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_fake_keeps_the_kernels_checks_beside_outputs(device):
    def halving(**options):
        return custom_op(
            "typed_shapes::into", kernel_named("halve"), outputs={"out": "x"}, **options
        )

    x, operator = ONES(4, 4, device=device), halving(shapes={"x": "*r 2*d", "out": "*r d"})
    assert operator(x).shape == (4, 2)
    with pytest.raises(BufferError, match="must be contiguous"):
        operator(x.t())
    with pytest.raises(TypeError, match="has dtype"):
        operator(x.double())
    with pytest.raises(ValueError, match=r"2\*d is 8"):
        halving()(x)


def test_one_graph_serves_all_sizes():
    def model(x, k, silu_and_mul=silu_and_mul, top_k=torch.topk):
        return tuple(top_k(silu_and_mul(x)[:, 1:], k))

    ours = operator_named("silu_and_mul"), operator_named("top_k")
    compiled = torch.compile(
        lambda x, k: model(x, k, *ours), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    with torch._dynamo.config.patch(error_on_recompile=True):
        for x, k in ((torch.randn(3, 12), 2), (torch.randn(5, 30), 4)):
            torch.testing.assert_close(compiled(x, k), model(x, k))


def test_the_fake_takes_a_size_that_depends_on_the_data():
    operator = operator_named("silu_and_mul")
    compiled = torch.compile(
        lambda x: operator(x[x[:, 0] > 0][:, :2]), fullgraph=True, backend="aot_eager"
    )
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        x = torch.arange(-8.0, 16.0).reshape(6, 4)
        torch.testing.assert_close(compiled(x), silu_and_mul(x[3:, :2]))


def positions():
    return torch.zeros(2, dtype=torch.long)


REFUSALS = [
    ("silu_and_mul", lambda: (ONES(2, 7),), "which 2*d cannot be"),
    ("silu_and_mul", lambda: (ONES(2, 8)[:, ::2],), "its last axis must be contiguous"),
    ("silu_and_mul", lambda: (ONES(2, 3, 4).transpose(0, 1),), "cannot count as one"),
    ("top_k", lambda: (ONES(2, 3), 4), "which k+r cannot be"),
    ("top_k", lambda: (ONES(2, 3), -1), "k is -1, but a size must be 0 or more"),
    ("rotary_", lambda: (positions(), ONES(2, 1, 4), ONES(2, 1, 6), ONES(1, 4)), "2*r is 4"),
    ("rotary_", lambda: (positions(), ONES(4).expand(2, 1, 4), None, ONES(1, 4)), "may overlap"),
    ("rotary_", lambda: (positions(), None, None, ONES(1, 4)), "query is None, but is not"),
    ("windows", lambda: (ONES(9), None, ONES(3), 1, 0), "divides by zero"),
    ("windows", lambda: (ONES(0), None, ONES(9), 0, 1), "which is -3 here"),
    ("windows", lambda: (ONES(9), None, ONES(3), 2**62, 1), "overflows 64 bits"),
    ("windows", lambda: (ONES(9), ONES(5), ONES(7), 2, 1), "which w*p cannot be"),
    ("width", lambda: (ONES(3), 1000), "k is 1000, but k is 3"),
    ("width", lambda: (ONES(3), -5), "a size must be 0 or more"),
    ("head", lambda: (ONES(2, 3).t(), 1), "but must be contiguous"),
    ("add_", lambda: (ONES(4).unfold(0, 3, 1), ONES(2, 3)), "may overlap"),
]


def on_meta(value):
    if not torch.is_tensor(value):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")


@pytest.mark.parametrize(("name", "make", "words"), REFUSALS)
def test_the_kernel_and_its_fake_refuse_alike(name, make, words):
    errors = set()
    for function, arguments in (
        (kernel_named(name), make()),
        (operator_named(name), map(on_meta, make())),
    ):
        with pytest.raises((ValueError, BufferError, TypeError), match=re.escape(words)) as caught:
            function(*arguments)
        errors.add((caught.type, str(caught.value)))
    assert len(errors) == 1


def test_the_fake_takes_the_strides_that_the_kernel_does():
    def refuses(*arguments):
        try:
            operator(*arguments)
        except BufferError:
            return True
        return False

    operator, verdicts = operator_named("rotary_"), []
    generator, memory = np.random.default_rng(0), torch.zeros(200)
    for _ in range(300):
        shape = [*generator.integers(1, 3, 3).tolist(), 2]
        strides = [
            *generator.choice([0, 1, 2, 4, 8, 16], 3).tolist(),
            int(generator.choice([1, 3])),
        ]
        places = torch.zeros(shape[:2], dtype=torch.long)
        arguments = places, memory.as_strided(shape, strides), None, ONES(1, 2)
        verdicts.append(refuses(*arguments))
        assert refuses(*map(on_meta, arguments)) == verdicts[-1], (shape, strides)
    assert 20 < sum(verdicts) < 280


@pytest.mark.parametrize("route", [lambda op: op, lambda op: op._opoverload.__call__])
def test_running_out_of_memory_in_an_operator_is_torchs_error(route):
    with pytest.raises(torch.cuda.OutOfMemoryError, match="allocate") as caught:
        route(operator_named("head"))(ONES(1, 1), 2**58)
    assert isinstance(caught.value, MemoryError)


def test_a_kernel_from_an_older_kit_needs_a_rebuild_or_a_schema():
    def kernel(x):
        return x + 1

    tensor = 'typing.Annotated[typing.Any, "float32[*]"]'
    kernel.__nb_signature__ = ((f"def kernel(x: {tensor} | None) -> {tensor}", None, None),)
    with pytest.raises(ValueError, match=r"older than 0\.4; rebuild its module, or give `schema`"):
        custom_op("typed_shapes::old", kernel)
    operator = custom_op(
        "typed_shapes::old", kernel, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    assert operator(ONES(1)).item() == 2


def compiler_errors(compiler, folder, *outputs):
    """For a kernel with one variant for each of these arguments of Out."""
    require_program(compiler)
    functions = [f"void f{at}(In<float, 'd'>, Out<{each}>) {{}}" for at, each in enumerate(outputs)]
    variants = ", ".join(f"decltype(&f{at})" for at in range(len(outputs)))
    (source := folder / "unit.cpp").write_text(
        "#include <dlx/typed/typed_kernel.h>\nusing namespace dlx;\n"
        f"{' '.join(functions)}\n"
        f"template struct detail::TypedKernel<{variants}>;\n"
    )
    command = [compiler, source, "-fsyntax-only", "-std=c++17", *cxx.kit_flags()]
    return re.findall(r"error: .*", run(*command, check=False, LD_PRELOAD=None).stderr)


@pytest.mark.once
@pytest.mark.parametrize("compiler", ["g++", "clang++"])
@pytest.mark.parametrize(
    ("output", "words"),
    [
        ("'d' / 2", r"write Fixed<3> for a fixed size, and .{1,2}d//2.{1,2}_axis for half of d"),
        ('"d/2"_axis', "an axis is a letter"),
        ('"d+1+1+1+1+1"_axis', "up to 10 characters"),
        ("Fixed<-1>", "an axis is a letter"),
        ('"d+e"_axis', "each letter must stand in an argument"),
    ],
)
def test_a_bad_axis_does_not_compile(compiler, output, words, tmp_path):
    assert re.search(words, compiler_errors(compiler, tmp_path, f"float, {output}")[0])


@pytest.mark.once
def test_a_variant_that_no_call_could_choose_does_not_compile(tmp_path):
    (error,) = compiler_errors("g++", tmp_path, "float, 'd'", "double, 'd'")
    assert "cannot choose the dtype of an Out" in error
    assert compiler_errors("g++", tmp_path, "float, 'd'", "float, 'd'") == []
