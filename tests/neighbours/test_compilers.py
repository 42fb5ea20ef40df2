"""Kernels from Apache TVM and CuTe DSL, which take torch tensors through our table."""

import re

import pytest
import torch
import tvm_ffi
from neighbours import compilers
from neighbours.compilers import by_cute, by_tvm

from support import run_python
from support.operators import define, python_frames_of, through_dispatcher
from support.special import negated, wrapper
from support.taken import is_taken
from torch_dlpack_ext import LazyKernel, custom_op, explain

X = torch.arange(12.0).reshape(4, 3)
COMPILERS = {"tvm": by_tvm, "cute": by_cute}


@pytest.fixture(params=COMPILERS)
def affine(request):
    return COMPILERS[request.param]()


def test_values_come_through_the_table_alone(affine, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "__dlpack__", None)
    monkeypatch.setattr(torch.utils.dlpack, "to_dlpack", None)
    with torch.inference_mode():
        inference = X.clone()
    for x in (X, X[1:], X[2:3], X[:0], torch.nn.Parameter(X), inference):
        y = torch.zeros(x.shape)
        affine(x, y)
        assert torch.equal(y, 2 * x + 1)


def test_we_make_their_calls(affine):
    affine(X, torch.zeros(4, 3))
    assert is_taken(affine, X, y := torch.zeros(4, 3)) and torch.equal(y, 2 * X + 1)


def test_we_make_the_calls_of_cutes_subclass():
    fill = compilers.fill_by_cute()
    fill(torch.zeros(2))
    assert type(fill) is not tvm_ffi.Function and is_taken(fill, y := torch.zeros(2))
    assert y.tolist() == [14, 14]


def test_a_write_reaches_only_its_view(affine):
    whole = torch.zeros(6, 3)
    affine(X, whole[1:5])
    assert torch.equal(whole, torch.nn.functional.pad(2 * X + 1, (0, 0, 1, 1)))
    affine(X, lazy := torch._lazy_clone(sibling := torch.zeros(4, 3)))
    assert torch.equal(lazy, 2 * X + 1) and not sibling.any()


def test_our_refusals(affine):
    (freed := X.clone()[1:]).untyped_storage().resize_(0)
    for x, words in (
        (negated()[None], "negative bit.*resolve_neg"),
        (freed, "storage has 0 bytes"),
        (wrapper(2, 3), "wrapper subclass"),
        (torch.ones(2, 3, device="meta"), "meta device"),
        (X.to_sparse(), "is sparse; pass to_dense"),
    ):
        y = torch.zeros(x.shape)
        with pytest.raises(BufferError, match=words):
            affine(x, y)
        assert not y.any()


@pytest.mark.parametrize("compiler", COMPILERS)
def test_torchs_own_table_gives_the_wrong_sign(compiler):
    """The control: the refusals above are ours, and not the compiler's."""
    code = f"""
        import torch
        from neighbours.compilers import by_{compiler}
        x = torch._neg_view(torch.ones(1, 3))
        by_{compiler}()(x, y := torch.zeros(1, 3))
        print(y[0, 0].item(), (2 * x + 1)[0, 0].item())
    """
    assert run_python(code, TORCH_DLPACK_EXT_DISABLE=1).stdout == "3.0 -1.0\n"


def test_as_an_operator(affine):
    @custom_op("neighbours::affine", mutates_args=["y"])
    def operator(x: torch.Tensor, y: torch.Tensor) -> None:
        affine(x, y)

    def model(x):
        y = torch.empty_like(x)
        operator(x, y)
        return y.sum(0)

    for function in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        assert torch.equal(function(X), (2 * X + 1).sum(0))


def test_one_operator_of_cutes_silu_and_mul_for_two_dtypes_and_any_width():
    def expected(x):
        gate, up = x.chunk(2, -1)
        return torch.nn.functional.silu(gate) * up

    operator = custom_op(
        "neighbours::silu_and_mul",
        LazyKernel(compilers.silu_and_mul_by_cute, key=["x.dtype", "d"]),
        schema="(Tensor(a!) out, Tensor x) -> ()",
        mutates_args=["out"],
        outputs={"out": "x"},
        shapes={"x": "rows 2*d", "out": "rows d"},
    )
    for dtype in (torch.float32, torch.float64):
        torch._dynamo.reset()
        compiled = torch.compile(lambda x: operator(x), dynamic=True, fullgraph=True)
        with torch._dynamo.config.patch(error_on_recompile=True):
            for shape in ((3, 8), (5, 22), (2, 8)):
                x = torch.randn(shape, dtype=dtype)
                for function in (compiled, operator):
                    torch.testing.assert_close(function(x), expected(x), rtol=1e-5, atol=1e-5)
                assert python_frames_of(lambda x=x: operator(x)) == []
    assert len(operator._kernels.by_device[None].variants) == 4
    assert str(explain(operator, x)) == "direct route: nothing needs the dispatcher"


AFFINE = {"schema": "(Tensor x, Tensor(a!) y) -> ()", "outputs": {"y": "x"}}


@pytest.mark.parametrize("make", [by_cute, lambda: by_tvm()["main"]], ids=["cute", "tvm's recipe"])
def test_no_python_runs(make):
    operator = define(make(), **AFFINE)
    assert torch.equal(operator(X), 2 * X + 1)
    assert torch.equal(through_dispatcher(operator)(X), 2 * X + 1)
    assert python_frames_of(lambda: operator(X)) == []


def test_tvms_executable_works_and_is_told_the_recipe():
    operator = define(executable := by_tvm(), **AFFINE)
    assert torch.equal(operator(X), 2 * X + 1)
    assert re.search(r"through Python.*executable\['main'\]", explain(operator, X).reason)
    with pytest.raises(ValueError, match=r"give schema=.*executable\['main'\]"):
        define(executable)


def test_cutes_wrapper_stays_where_it_has_work():
    fill, y = compilers.fill_by_cute(), torch.zeros(2)
    for parameters, arguments, keywords, value, is_native in (
        (", float value, *, float offset", [1], {"offset": 3}, 5, True),
        ("", [], {}, 14, False),
        (", *, float offset, float value", [], {"value": 1, "offset": 4}, 6, False),
    ):
        operator = define(fill, schema=f"(Tensor(a!) y{parameters}) -> ()", mutates_args=["y"])
        operator(y, *arguments, **keywords)
        assert y.tolist() == [value, value]
        assert ("Python" not in explain(operator, y, *arguments, **keywords).reason) == is_native
    wait = define(compilers.wait_by_cute(), schema="(Tensor like, int event) -> ()")
    assert re.search("through Python.*without an event", explain(wait, y, 0).reason)
