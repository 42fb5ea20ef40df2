"""A typed kernel needs nothing but a name to become an operator."""

import pytest
import torch

from support import run_python, typed_example, typed_kernels
from support.operators import is_direct, python_frames_of
from torch_dlpack_ext import custom_op

X = torch.arange(6.0).reshape(2, 3)
SAMPLES = {
    "add_": (
        (X.double(), X.double()),
        "(Tensor(a0!) y, Tensor x, Tensor? bias=None, *, float scale=1.) -> ()",
    ),
    "copy": ((X.bfloat16(),), "(Tensor x) -> Tensor"),
    "head": ((X, 2), "(Tensor x, SymInt k=1) -> (Tensor, Tensor)"),
    "scalars": (
        (X[0, 0], 1, True, "a", [1]),
        "(Tensor x, SymInt count, bool flag, str text, SymInt[] sizes=[1, 2], "
        "float? limit=None) -> Tensor",
    ),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_the_signature_gives_schema_and_fake(name):
    arguments, schema = SAMPLES[name]
    operator = custom_op(f"typed::{name}", getattr(typed_kernels(), name))
    assert str(operator._opoverload._schema) == f"typed::{name}{schema}"
    assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}
    assert python_frames_of(lambda: operator(*arguments)) == []


def test_a_mutated_argument_gets_a_new_version(route):
    # From 2.13 on, a kernel's own writes count too, as those of torch's in-place operators do.
    bumps = 2 if torch.__version__ >= "2.13" else 1
    y, x = torch.ones(2, 3), X.clone()
    route(custom_op("typed::add_", typed_kernels().add_, mutates_args=["y"]))(y, x, scale=2)
    assert (y.tolist(), y._version, x._version) == ((2 * X + 1).tolist(), bumps, 0)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.once)])
def test_the_example_compiles_into_a_full_graph(backend):
    rmsnorm = custom_op("typed::rmsnorm", typed_example().rmsnorm)
    compiled = torch.compile(
        lambda x, w: rmsnorm(x, w), fullgraph=True, dynamic=True, backend=backend
    )
    with torch._dynamo.config.patch(error_on_recompile=True):
        for shape in ((2, 3, 8), (4, 5, 16)):
            x, weight = torch.randn(shape), torch.randn(shape[-1])
            expected = torch.nn.functional.rms_norm(x, shape[-1:], weight, 1e-6)
            torch.testing.assert_close(compiled(x, weight), expected)


@pytest.mark.parametrize(
    ("name", "arguments", "kind"),
    [
        ("add_", (X, X, X[:, 0]), ValueError),
        ("add_", (X, X[None]), ValueError),
        ("add_", (X, X.double()), TypeError),
        ("head", (X[0],), ValueError),
        ("fixed", (X.t(), X[:, :2], 2), ValueError),
        ("fixed", (X, X[:, :2], 3), ValueError),
    ],
)
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_fake_refuses_what_the_kernel_does(name, arguments, kind, device):
    operator = custom_op(f"typed::{name}", getattr(typed_kernels(), name))
    with pytest.raises(kind, match=rf"{name}\(\): "):
        operator(*(a.to(device).contiguous() if torch.is_tensor(a) else a for a in arguments))


def test_a_returned_number():
    operator = custom_op("typed::address", typed_kernels().address)
    assert operator(X) == X.data_ptr() and is_direct(operator, X)


def test_a_default_that_the_signature_shows_by_name():
    operator = custom_op("typed::shown", typed_kernels().shown)
    assert str(operator._opoverload._schema) == "typed::shown(Tensor x, float a=1.) -> ()"


def test_bad_definitions():
    with pytest.raises(ValueError, match="leave mutates_args out"):
        custom_op("typed::add_", typed_kernels().add_, mutates_args=())
    with pytest.raises(ValueError, match="several overloads"):
        custom_op("typed::rank", typed_kernels().rank)
    for name, words in (
        ("keyword", "not valid in Python"),
        ("sum_without_gil", "pause has a type that a schema lacks"),
        ("infinite", "default of a"),
    ):
        with pytest.raises(ValueError, match=words):
            custom_op("typed::odd", getattr(typed_kernels(), name))
    with pytest.raises(ValueError, match="move them to one device"):
        custom_op("typed::add_", typed_kernels().add_)(X.to("meta"), X)
    with pytest.raises(TypeError, match="needs mutates_args"):
        custom_op("typed::other", lambda x: x)


def test_without_the_library():
    code = """
        import torch, support, torch_dlpack_ext
        rmsnorm = torch_dlpack_ext.custom_op("my::rmsnorm", support.typed_example().rmsnorm)
        print(rmsnorm(torch.full((2,), 3.0), torch.nn.Parameter(torch.ones(2)), 0).tolist())
    """
    assert run_python(code, TORCH_DLPACK_EXT_DISABLE=1).stdout == "[1.0, 1.0]\n"
