"""An operator that mutates writes to the same place when it is compiled."""

import os

import pytest
import torch
from torch import Tensor
from torch._inductor.utils import run_and_get_code

from support import needs_torch, view_programs
from support.operators import define, leaf
from torch_dlpack_ext import custom_op

INDUCTOR = pytest.param("inductor", marks=pytest.mark.once)
# `make views` runs more of them.
SEEDS = {"eager": 200, "aot_eager": 32, "inductor": 8}
TIMES = int(os.environ.get("VIEW_PROGRAMS_TIMES", "1"))


@pytest.fixture
def ops():
    return view_programs.our_operators()


@pytest.mark.parametrize(
    "part", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 2 * TIMES))]
)
@pytest.mark.parametrize("backend", ["eager", "aot_eager", INDUCTOR])
def test_seeded_programs_give_the_values_of_torchs_own_operators(ops, backend, part):
    count = SEEDS[backend] // 2
    for seed in range(part * count, (part + 1) * count):

        def compiler(program, dynamic=seed % 2 == 1):
            torch._dynamo.reset()
            options = {"backend": backend, "dynamic": dynamic, "fullgraph": True}
            return program if backend == "eager" else torch.compile(program, **options)

        expected = view_programs.results_of(seed, view_programs.TORCHS)
        found = view_programs.results_of(seed, ops, compiler)
        assert found == expected, view_programs.source_of(seed)


def two_rows(ops, c, x):
    ops.put(c[1], x)
    ops.put(c[2], x + 1)


def slice_of_an_input(ops, c, x):
    ops.put(c[1:2], x)


def buffer_in_an_input(ops, c, x):
    ops.reverse(x[None], out=c[1:2])


def another_dtype(ops, c, x):
    ops.store(x, c.view(torch.int32)[1:2], c[3])


def old_values_are_needed(ops, c, x):
    old = c.flip(0)
    ops.put(c[1], x)
    return old + 0


def old_values_are_computed_late(ops, c, x):
    old = c + 1
    ops.put(c, old + x)
    return old + 0


def clone_of_a_view(ops, c, x):
    ops.put(y := c[1:2].clone(), x)
    return y + 0


def clone_of_what_is_read(ops, c, x):
    ops.put(c[1], x)
    return ops.reverse(c[1:2], out=c[1:2].clone()) + 0


def clone_beside_a_real_alias(ops, c, x):
    ops.reverse_both(c[0], c[0].clone(), c[1])


IN_PLACE = [two_rows, slice_of_an_input, buffer_in_an_input, another_dtype]
OTHERS = [
    old_values_are_needed,
    old_values_are_computed_late,
    clone_of_a_view,
    clone_of_what_is_read,
    clone_beside_a_real_alias,
]


def results_of(program, ops):
    kv = torch.arange(3.0 * 4 * 4).view(3, 4, 4)
    results = [program(ops, kv[layer], torch.arange(4.0) + 100) for layer in (1, 2)]
    return [kv.tolist(), *(each is None or each.tolist() for each in results)]


@pytest.mark.parametrize("dynamic", [pytest.param(False, marks=pytest.mark.slow), True])
def test_programs_that_inductor_gets_wrong_for_torchs_custom_op(ops, dynamic):
    for program in IN_PLACE + OTHERS:
        compiled = torch.compile(program, dynamic=dynamic, fullgraph=True)
        assert results_of(compiled, ops) == results_of(program, view_programs.TORCHS), program


@pytest.mark.once
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("dynamic", [False, True])
def test_inductor_writes_in_place(mode, dynamic):
    def note(out: Tensor, x: Tensor) -> None:
        addresses.append(out.data_ptr())

    def program(cache, x):
        put(cache[1], x)
        put(cache.view(torch.int32)[2], cache[0])
        put(cache.detach()[3], x)
        put(cache, cache)
        fill(x, out=cache[4])

    put, addresses = define(note, mutates_args=["out"]), []
    fill = define(note, mutates_args=["out"], outputs={"out": "x"})
    with mode():
        cache = torch.zeros(2, 5, 3)[1]
        torch.compile(program, dynamic=dynamic, fullgraph=True)(cache, torch.ones(3))
    assert addresses == [cache[row].data_ptr() for row in (1, 2, 3, 0, 4)]


@pytest.mark.once
def test_a_product_is_written_in_place_too(ops):
    def program(x, weight):
        q, k = torch.nn.functional.linear(x, weight).split(2, -1)
        ops.store(x[..., :2], q, k)
        return q, k

    code = run_and_get_code(torch.compile(program), torch.ones(2, 3, 4), torch.ones(4, 4))[1][0]
    assert "_on_views" in code and "cpp_fused" not in code


@pytest.mark.slow
def test_a_view_inside_cond(ops):
    def program(c, x):
        def branch(row):
            return lambda c, x: (ops.store(x, (own := c + 1)[row]), own * 1)[1]

        return torch.cond(x.sum() > 0, branch(1), branch(2), (c, x))

    result = torch.compile(program, fullgraph=True)(torch.zeros(3, 1), torch.full((1,), 5.0))
    assert result.tolist() == [[1], [5], [1]]


@needs_torch("2.9")
@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
def test_views_whose_places_depend_on_data(backend):
    def program(c, sizes):
        for value, view in enumerate(c[1].split(sizes.tolist()), 1):
            fill_(view, value)

    fill_ = define(
        lambda out, v: out.fill_(v) is None or None,
        schema="(Tensor(a!) out, int v) -> ()",
        mutates_args=None,
    )
    compiled = torch.compile(program, backend=backend, fullgraph=True)
    with torch._dynamo.config.patch(capture_scalar_outputs=True):  # torch 2.9 needs it for tolist()
        compiled(c := torch.zeros(3, 2, 4)[1], torch.tensor([1, 3]))
    assert c.tolist() == [[0] * 4, [1, 2, 2, 2]]


def test_overloads_have_helpers_of_their_own():
    for name in ("test::gemm.out", "test::gemm_out"):
        custom_op(name, view_programs.put, mutates_args=["out"])(
            out := torch.zeros(1), torch.ones(1)
        )
        assert out.item() == 1


@needs_torch("2.5")
def test_the_helper_restores_the_strides_that_were_traced(ops):
    """Inductor may choose others, as it does around a convolution."""
    from torch._dynamo.backends.common import aot_autograd

    def by_columns(graph, _):
        (call,) = (it for it in graph.graph.nodes if "_on_views" in str(it.args))
        return lambda c, x: graph(c.t().contiguous().t(), x) if call else None

    def program(c, x):
        ops.put((own := c + 0)[1], x)
        return own

    backend = aot_autograd(fw_compiler=by_columns)
    result = torch.compile(program, backend=backend)(torch.zeros(3, 2), torch.ones(2))
    assert result.tolist() == [[0, 0], [1, 1], [0, 0]]


@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
def test_a_gradient_through_two_views(ops, backend):
    def program(put, w):
        c = (w.repeat(3, 1).exp() + 1)[1:]
        put(c[0], w * 2)
        put(c[1, :1], w[1:] ** 2)
        return (c * c).sum()

    ops.put.register_autograd(lambda _, gradient: (torch.zeros_like(gradient), gradient))
    compiled, w = torch.compile(program, backend=backend, dynamic=True, fullgraph=True), leaf(2)
    found, expected = compiled(ops.put, w), program(Tensor.copy_, w)
    torch.testing.assert_close(*(torch.autograd.grad(it, w) for it in (found, expected)))


@needs_torch("2.5")
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_graph_names_no_helper(ops, strict):
    class Model(torch.nn.Module):
        def forward(self, c, x):
            two_rows(ops, c, x)
            buffer_in_an_input(ops, c[2:], x)

    inputs = torch.zeros(4, 4), torch.arange(4.0)
    program = torch.export.export(Model(), inputs, strict=strict).run_decompositions()
    assert "_on_views" not in str(program.graph) and "_into" not in str(program.graph)
    program.module()(c := torch.zeros(8, 4)[4:], inputs[1])
    assert c.tolist() == [[0] * 4, [0, 1, 2, 3], [1, 2, 3, 4], [3, 2, 1, 0]]


@pytest.mark.skipif(
    not "2.7" <= torch.__version__ < "2.13", reason="2.12 is the first that is right"
)
def test_aot_inductor_gets_the_dtype_right_or_refuses(tmp_path):
    class Model(torch.nn.Module):
        def forward(self, x):
            return cast(x, torch.int16)

    def run():
        program, path = torch.export.export(Model(), (x,)), str(tmp_path / "model.pt2")
        package = torch._inductor.aoti_compile_and_package(program, package_path=path)
        return torch._inductor.aoti_load_package(package)(x)

    options = {"outputs": {"out": "dtype"}, "shapes": {"x": "n", "out": "n"}, "mutates_args": None}
    schema, x = "(Tensor(a!) out, Tensor x, ScalarType dtype) -> ()", torch.arange(3.0)
    cast = define(lambda out, x, _: out.copy_(x), schema=schema, **options)
    if torch.__version__ < "2.12":
        with pytest.raises(Exception, match=r"another value for 'dtype' .* use torch 2\.12"):
            run()
    else:
        torch.testing.assert_close(run(), x.short())
