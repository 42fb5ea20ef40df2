"""`op(x, out=buffer)`, and the other things that real signatures need."""

import random

import pytest
import torch
import tvm_ffi
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode, register_flop_formula

from support import needs_torch, run_python
from support.operators import (
    define,
    is_direct,
    leaf,
    need_library,
    python_frames_of,
    through_dispatcher,
    unseen,
)
from torch_dlpack_ext import custom_op, from_dlpack

X = torch.arange(4.0).view(2, 2)


def split(total: Tensor, x: Tensor, scaled: Tensor, *, factor: float = 2.0) -> None:
    unseen(total)[...] = unseen(x).sum(-1)
    unseen(scaled)[...] = unseen(x) * factor


def splitting(total=None):
    if total:
        return define(split, outputs={"total": total, "scaled": "x"})
    return define(split, outputs={"total": "x", "scaled": "x"}, shapes={"x": "n _", "total": "n"})


def doubling():
    def double(out: Tensor, x: Tensor) -> None:
        unseen(out)[...] = unseen(x) * 2

    return define(double, mutates_args=["out"], outputs={"out": "x"})


def overload_out(operator):
    return operator._opoverload.overloadpacket.out


FORMS = {
    "object": lambda operator: operator,
    "packet": lambda operator: operator._opoverload.overloadpacket,
    "overload": overload_out,
    "registered": lambda operator: through_dispatcher(overload_out(operator)),
}


@pytest.fixture(params=FORMS)
def form(request):
    return FORMS[request.param]


@pytest.mark.parametrize("total", [None, lambda x, factor: x.shape[:1], lambda x, factor: x[:, 0]])
def test_buffers_are_filled_bumped_and_returned(form, total):
    call, buffers = form(splitting(total)), {"scaled": torch.empty(2, 2), "total": torch.empty(2)}
    first, second = call(X, factor=3.0, **buffers)
    assert first is buffers["total"] and second is buffers["scaled"]
    assert (first.tolist(), second.tolist()) == ([1, 5], [[0, 3], [6, 9]])
    assert (first._version, second._version) == (1, 1)
    assert call(X, total=None, scaled=None)[1].tolist() == [[0, 2], [4, 6]]


@pytest.mark.parametrize("given", ["total", "scaled"])
def test_the_outputs_without_a_buffer_are_allocated(form, given):
    call, expected = form(splitting()), {"total": X.sum(1), "scaled": 2 * X}
    buffer = torch.empty_like(expected[given])
    for others in ({}, dict.fromkeys(expected)):
        results = dict(zip(expected, call(X, **others | {given: buffer}), strict=True))
        assert results[given] is buffer
        torch.testing.assert_close(results, expected)
    if form is not FORMS["registered"]:
        assert python_frames_of(lambda: call(X, **{given: buffer}))[:1] == ["split"]


def test_an_allocated_output_beside_a_buffer_may_not_become_an_alias(form):
    def kernel(first: Tensor, second: Tensor, x: Tensor) -> None:
        second.set_(x)

    outputs = {"first": "x", "second": "x"}
    with pytest.raises(RuntimeError, match="may not alias"):
        form(define(kernel, mutates_args=outputs, outputs=outputs))(X, first=X.clone())


@pytest.mark.parametrize("name", ["object", "packet", "overload"])
@pytest.mark.parametrize("out", [None, torch.empty(2, 2)])
def test_calls_with_a_buffer_and_without_go_direct(name, out):
    call = FORMS[name](doubling())
    assert python_frames_of(lambda: call(X, out=out))[:1] == ["double"]
    assert is_direct(call, X, out=out)


BAD = {
    "shape": (lambda: torch.empty(2, 3), ValueError, r"out has shape \(2, 3\), not \(2, 2\)"),
    "rank": (lambda: torch.empty(2), ValueError, r"out has shape \(2,?\)"),
    "dtype": (lambda: torch.empty(2, 2).int(), TypeError, "torch.int32, not torch.float32"),
    "layout": (lambda: torch.empty(2, 2).t(), ValueError, "out is not contiguous"),
    "device": (lambda: torch.empty(2, 2, device="meta"), ValueError, "is on meta, not on cpu"),
    "the input": (lambda: X, ValueError, "shares memory with another argument"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_buffer_that_does_not_fit_is_refused(form, case):
    make, kind, words = BAD[case]
    with pytest.raises(kind, match=words):
        form(doubling())(X, out=make())
    assert X.sum() == 6


def test_a_buffer_may_lie_beside_the_input(form):
    memory = torch.ones(5)
    form(doubling())(memory[:2], out=memory[2:4])
    assert memory.tolist() == [1, 1, 2, 2, 1]
    with pytest.raises(ValueError, match="shares memory"):
        form(doubling())(memory[:2], out=memory[1:3])


def test_memory_is_compared_by_addresses(form):
    x, call = torch.ones(4), form(doubling())
    with pytest.raises(ValueError, match="shares memory"):
        call(x, out=from_dlpack(x))
    assert call(x, out=x._lazy_clone()).tolist() == [2] * 4 and x.sum() == 4


def test_a_buffer_is_refused_exactly_if_it_shares_a_byte(form):
    def any_view():
        dtype = rng.choice([torch.uint8, torch.int16, torch.int32])
        shape = [rng.randint(1, 3) for _ in range(rng.randint(0, 3))]
        strides = [rng.randint(0, 7) for _ in shape]
        return memory.view(dtype).as_strided(shape, strides, rng.randint(0, 9))

    schema, rng, refused = "(Tensor(a!) out, Tensor like, Tensor x) -> ()", random.Random(0), 0
    call = form(define(lambda *_: None, schema=schema, mutates_args=None, outputs={"out": "like"}))
    for _ in range(500):
        memory, start = torch.zeros(256, dtype=torch.uint8), rng.randint(0, 20)
        x, buffer = any_view(), memory.view(torch.int16)[start : start + rng.randint(0, 3)]
        buffer.fill_(-1)
        if x.any():
            refused += 1
            with pytest.raises(ValueError, match="shares memory"):
                call(buffer.clone(), x, out=from_dlpack(buffer))
        else:
            call(buffer.clone(), x, out=from_dlpack(buffer))
    assert 50 < refused < 450


class Seen(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names = [*getattr(self, "names", ()), func.name().partition("::")[2]]
        return func(*args, **(kwargs or {}))


def test_a_mode_sees_the_default_overload_and_a_copy(form):
    operator, buffer = doubling(), torch.empty(2, 2)
    with Seen() as mode:
        assert form(operator)(X, out=buffer) is buffer
        with pytest.raises(ValueError, match="shares memory"):
            form(operator)(X, out=X)
    assert mode.names == [operator.__name__, "copy_"] and torch.equal(buffer, 2 * X)


def test_so_does_a_subclass():
    class Watching(Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(str(func))
            return super().__torch_function__(func, types, args, kwargs)

    operator, seen = doubling(), []
    assert torch.equal(operator(X.as_subclass(Watching), out=torch.empty(2, 2)), 2 * X)
    assert [name for name in seen if name.startswith("test.")] == [str(operator._opoverload)]


@pytest.mark.filterwarnings("ignore")
def test_tracers_and_transforms(form):
    def function(x):
        return call(X, out=torch.zeros(2, 2)) * x

    call = form(doubling())
    torch.testing.assert_close(torch.func.linearize(function, X)[1](X), 2 * X * X)
    if hasattr(torch.jit, "trace"):  # before torch 2.16
        torch.testing.assert_close(torch.jit.trace(function, X.clone())(X + 1), 2 * X * (X + 1))
    captured = torch.empty(2, 2)
    assert torch.equal(torch.func.grad(lambda x: (call(X, out=captured) * x).sum())(X), 2 * X)


@needs_torch("2.5")
def test_flops_are_counted(form):
    operator = doubling()
    register_flop_formula(operator._opoverload.overloadpacket)(lambda *_, **__: 7)
    with FlopCounterMode(display=False) as counter:
        form(operator)(X, out=torch.empty(2, 2))
    assert counter.get_total_flops() == 7


@needs_torch("2.5")
@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_dtensor(backend):
    import torch.distributed as dist
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
    from torch.distributed.tensor.experimental import register_sharding

    def function(x, buffer):
        return operator(x, out=buffer) + 1

    operator = doubling()
    register_sharding(operator._opoverload)(lambda x: [([Shard(0)], [Shard(0)])])
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    mesh = init_device_mesh("cpu", (1,))
    x, buffer = (distribute_tensor(it, mesh, [Shard(0)]) for it in (X, X * 0))
    (torch.compile(function, backend=backend) if backend else function)(x, buffer)
    assert torch.equal(buffer.to_local(), 2 * X)


def test_it_raises_where_a_gradient_is_needed(form):
    operator, x = doubling(), leaf(1)
    operator.register_autograd(lambda _, gradient: gradient * 2)
    for arguments in ((x, x.detach().clone()), (x.detach(), x * 1)):
        with pytest.raises(RuntimeError, match=r"out=\.\.\. arguments have no gradient"):
            form(operator)(arguments[0], out=arguments[1])
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="has a tangent"):
        form(operator)(forward_ad.make_dual(X, X), out=X.clone())
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert form(operator)(x, out=torch.empty_like(x)).item() == 1
    assert torch.autograd.grad(form(operator)(x, out=None), x)[0].item() == 2


def test_it_follows_the_operators_kernels_and_bumps_its_other_arguments(form):
    schema = "(Tensor(a!) out, Tensor(b!) count, Tensor x, int n=1) -> ()"
    operator = define(
        lambda out, *_: out.fill_(1), schema=schema, mutates_args=None, outputs={"out": "x"}
    )
    operator.register_kernel("cpu", lambda out, count, x: unseen(out).fill(2))
    assert form(operator)(count := torch.zeros(1), X, out=X.clone()).sum() == 8
    assert count._version == 1


def test_a_second_definition_takes_over(form):
    need_library()  # without it, an old overload is as stale as on stock torch
    for value in (1, 2):
        operator = custom_op(
            "test::again",
            lambda out, x, value=value: out.fill_(value),
            schema="(Tensor(a!) out, Tensor x) -> ()",
            outputs={"out": "x"},
        )
        if value == 1 and form is not FORMS["registered"]:
            first = form(operator)
    call = form(operator) if form is FORMS["registered"] else first
    assert call(X, out=X.clone()).sum() == 8


def test_a_users_own_overload_stays():
    theirs = custom_op("test::own.out", lambda x: x + 1, schema="(Tensor x) -> Tensor")
    schema = "(Tensor(a!) out, Tensor x) -> ()"
    ours = custom_op("test::own", lambda out, x: out.copy_(x), schema=schema, outputs={"out": "x"})
    assert (theirs(X).sum(), ours(X, out=torch.empty(2, 2)).sum()) == (10, 6)


@pytest.mark.parametrize(
    "backend", ["aot_eager", "export", pytest.param("inductor", marks=pytest.mark.once)]
)
def test_under_the_compilers(backend):
    class Model(torch.nn.Module):
        def forward(self, x, given):
            first = operator(x, out=given[1])
            second = packet(first + 1, out=torch.empty_like(x))
            return packet.out(second, out=None) + operator(x, out=None), first

    operator = doubling()
    packet = operator._opoverload.overloadpacket
    if backend == "export":
        compiled = torch.export.export(Model(), (X, torch.zeros(2, 2, 2))).module()
    else:
        compiled = torch.compile(Model(), backend=backend, fullgraph=True, dynamic=True)
    for mode in (torch.enable_grad, torch.inference_mode):
        with mode():
            result, first = compiled(X, given := torch.zeros(2, 2, 2))
        assert torch.equal(result, 10 * X + 4) and torch.equal(first, 2 * X)
        assert (given[0].sum(), given[1].sum()) == (0, 12)


def test_without_our_library():
    run_python(
        """
        import torch, torch_dlpack_ext as ours
        schema, shapes = "(Tensor(a!) out, Tensor x) -> ()", {"x": "n", "out": "2*n"}
        op = ours.custom_op("my::op", lambda out, x: out.fill_(1), schema=schema,
                            outputs={"out": "x"}, shapes=shapes)
        assert "not loaded" in ours.status().operators
        for size in (*range(300), 1, 1):
            assert op(torch.ones(size)).shape == (2 * size,)
        assert torch.ops.my.op(torch.ones(1), out=(out := torch.zeros(2))) is out and out.sum() == 2
    """,
        TORCH_DLPACK_EXT_DISABLE=1,
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.int64, None])
def test_an_argument_gives_the_dtype(route, dtype):
    schema = "(Tensor(a!) out, Tensor x, ScalarType? out_dtype=None) -> ()"
    options = {"schema": schema, "mutates_args": None, "outputs": {"out": "out_dtype"}}
    operator = define(lambda out, x, _: out.copy_(x[0]), shapes={"x": "n d", "out": "d"}, **options)
    result = route(operator)(X, dtype)
    assert (result.dtype, result.tolist()) == (dtype or X.dtype, [0, 1])
    assert operator(X, out_dtype=dtype, out=result) is result and is_direct(operator, X, dtype)
    assert operator(X.to("meta"), dtype).dtype == result.dtype
    with pytest.raises(ValueError, match="use an integer dtype"):
        route(operator)(X, torch.qint8)
    with pytest.raises(ValueError, match="only a dtype, 'out_dtype'; give its shape"):
        define(print, **options)


def test_a_schema_says_what_is_mutated():
    operator = custom_op("test::zero_", lambda x: unseen(x).fill(0), schema="(Tensor(a!) x) -> ()")
    operator(x := torch.ones(1))
    assert (x.item(), x._version) == (0, 1)
    with pytest.raises(TypeError, match="needs mutates_args"):
        custom_op("test::split", split)


@pytest.mark.parametrize("items", [[], [3, -1, 2**62], list(range(100))], ids=len)
def test_an_array_of_tvm_ffi_goes_direct(items):
    operator = define(lambda x, plan: plan, schema="(Tensor x, int[] plan) -> int[]")
    plan = tvm_ffi.Array(items)
    assert operator(X, plan) == through_dispatcher(operator)(X, plan) == items
    assert is_direct(operator, X, plan)


@pytest.mark.parametrize("item", [0.5, "a text that is too long to be inline", [1]], ids=repr)
def test_any_other_array_gets_torchs_error(item):
    operator, plan = (
        define(lambda x, plan: None, schema="(Tensor x, int[] plan) -> ()"),
        tvm_ffi.Array([1, item]),
    )
    for _ in range(3):
        with pytest.raises(RuntimeError, match="List\\[int\\]"):
            operator(X, plan)
    assert str(plan[1]) == str(tvm_ffi.Array([item])[0])


def test_no_level_of_a_transform_and_no_exported_graph_loses_a_gradient():
    operator, grad = doubling(), torch.func.grad

    def overwrites_what_was_saved(x):
        y = x * (buffer := torch.ones(2, 2))
        operator(X, out=buffer)
        return y.sum()

    def inner(weight):
        return grad(lambda x: (x * operator(weight, out=torch.empty(2, 2))).sum())(X).sum()

    class Model(torch.nn.Module):
        def forward(self, x):
            return operator(x, out=torch.empty_like(x)) + x

    with pytest.raises(RuntimeError, match="modified by an inplace"):
        grad(overwrites_what_was_saved)(X)
    with pytest.raises(RuntimeError, match="have no gradient"):
        grad(inner)(X)
    exported = torch.export.export(Model(), (X,)).run_decompositions().module()
    with pytest.raises(RuntimeError, match=r"derivative for aten::copy|no autograd formula"):
        exported(X.clone().requires_grad_()).sum().backward()


def test_a_buffer_with_the_negative_bit():
    assert torch.equal(doubling()(X, out=torch.empty(2, 2)._neg_view()), 2 * X)
