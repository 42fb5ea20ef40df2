"""Gradients through kernels that write to their arguments: eagerly on each route, and compiled."""

import numpy as np
import pytest
import torch
from torch import Tensor

from support import needs_torch
from support.operators import define, leaf, unseen


def triple_(y: Tensor) -> None:
    unseen(y)[...] *= 3


def mix_(q: Tensor, k: Tensor | None, w: Tensor) -> Tensor:
    for each in (q, k):
        if each is not None:
            unseen(each)[...] *= unseen(w)
    return q.sum(0)


def mix_by_torch(q, k, w):
    w = w.detach()
    q.mul_(w)
    if k is not None:
        k.mul_(w)
    return q.sum(0)


def mixing():
    def backward(ctx, for_result, for_q, for_k):
        (w,) = ctx.saved_tensors
        return (for_q + for_result) * w, None if for_k is None else for_k * w, None

    schema = "(Tensor(a!) q, Tensor(b!)? k, Tensor w) -> Tensor"
    operator = define(mix_, mutates_args=["q", "k"], schema=schema)
    operator.register_fake(lambda q, k, w: q.sum(0))
    operator.register_autograd(
        backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[2])
    )
    return operator


def whole(mix, x, w):
    q, k = x * 2, x.sin()
    return mix(q, k, w).sum() * 5 + (q * k).sum()


def without_a_key(mix, x, w):
    mix(q := x * 2, None, w)
    return q.square().sum()


def views_of_two(mix, x, w):
    q, k = (x * 2).t(), x.sin().t()
    return mix(q, k, w[0]).sum() + (q * k).sum()


def parts_of_one(mix, x, w):
    packed = x * 2
    early = packed[2]
    result = mix(packed[:1], packed[1:2], w)
    return (packed.square() * early).sum() + result.sum()


def a_buffer_without_history(mix, x, w):
    k = torch.ones_like(w)
    mix(q := x * 2, k, w)
    return (q * k).sum()


@pytest.mark.parametrize(
    "function", [whole, without_a_key, views_of_two, parts_of_one, a_buffer_without_history]
)
def test_the_gradient_is_that_of_torchs_own_in_place_operators(run, function):
    w, x, twin = leaf(4).detach(), leaf(3, 4), leaf(3, 4)
    loss, expected = run(function, mixing(), x, w), function(mix_by_torch, twin, w)
    (loss + expected).backward()
    torch.testing.assert_close((loss, x.grad), (expected, twin.grad))


@pytest.mark.parametrize("function", [whole, views_of_two, parts_of_one])
def test_second_derivatives(route, function):
    operator, w = route(mixing()), leaf(4).detach()
    assert torch.autograd.gradgradcheck(lambda x: function(operator, x, w), leaf(3, 4))


@pytest.mark.parametrize("as_view", [False, True])
def test_a_compiled_functions_input_gets_its_history(run, as_view):
    operator, w = define(triple_, mutates_args=["y"]), leaf(2)
    operator.register_autograd(lambda _, gradient: gradient * 3)
    y = w * 1
    run(lambda triple, y: triple(y), operator, y[:1] if as_view else y)
    y.sum().backward()
    assert w.grad.tolist() == [3, 1 if as_view else 3]


def test_a_list_and_a_buffer_for_the_result(run):
    if run.is_compiled and torch.__version__ < "2.5":
        pytest.skip("this torch refuses to compile an operator that mutates a list")

    def kernel(out: Tensor, parts: list[Tensor], x: Tensor) -> None:
        unseen(out)[...] = unseen(x) * 2
        for each in parts:
            triple_(each)

    def function(operator, x):
        operator(out := torch.empty_like(x), parts := [x * 10, x * 100], x)
        return (out + parts[0] + parts[1]).sum()

    schema = "(Tensor(a!) out, Tensor(b!)[] parts, Tensor x) -> ()"
    operator, x = define(kernel, mutates_args=["out", "parts"], schema=schema), leaf(1)
    operator.register_autograd(lambda _, out, parts: (None, [g * 3 for g in parts], out * 2))
    run(function, operator, x).backward()
    assert x.grad.item() == 332


@pytest.mark.skipif(not hasattr(torch.Tag, "inplace"), reason="this torch lacks the tag")
def test_an_operator_that_returns_its_argument(route):
    def kernel(y: Tensor) -> Tensor:
        return triple_(y) or y

    operator, w = define(kernel, mutates_args=["y"], tags=[torch.Tag.inplace]), leaf(1)
    operator.register_autograd(lambda _, gradient: gradient * 3)
    y = w * 1
    assert route(operator)(y) is y
    y.backward()
    assert w.grad.item() == 3


@pytest.mark.parametrize("saved", [lambda y: y, lambda y: y[:1], Tensor.detach])
def test_a_saved_input_that_was_overwritten_is_refused(run, saved):
    def setup(ctx, inputs, output):
        ctx.save_for_backward(saved(inputs[0]))

    def function(triple, w):
        triple(y := w * 1)
        return y.sum()

    operator = define(triple_, mutates_args=["y"])
    operator.register_autograd(lambda ctx, g: g * ctx.saved_tensors[0], setup_context=setup)
    with pytest.raises(Exception, match=r"saved 'y', which the kernel has overwritten"):
        run(function, operator, leaf(2)).backward()


KEEPING = {
    "attribute": lambda ctx, y: setattr(ctx, "y", y),
    "view": lambda ctx, y: setattr(ctx, "y", y.detach()[:1]),
    "containers": lambda ctx, y: setattr(ctx, "kept", {"inputs": [(1, y)]}),
    "for forward": lambda ctx, y: ctx.save_for_forward(y),
}


@pytest.mark.parametrize("keeping", KEEPING)
def test_so_is_one_that_is_kept_in_another_way(run, keeping):
    def setup(ctx, inputs, output):
        KEEPING[keeping](ctx, inputs[0])

    operator = define(triple_, mutates_args=["y"])
    operator.register_autograd(lambda ctx, g: g, setup_context=setup)
    with pytest.raises(Exception, match=r"saved 'y', .* even a clone\(\) there holds the new"):
        run(lambda triple, w: triple(y := w * 1) or y, operator, leaf(2))


def test_a_workspace_and_a_neighbour_of_the_argument_may_stay_on_the_context(run):
    def scale_(y: Tensor, by: Tensor, workspace: Tensor) -> None:
        unseen(y)[...] *= unseen(by)

    def setup(ctx, inputs, output):
        _, ctx.by, ctx.workspace = inputs

    def function(scale, w):
        columns = torch.stack([w, w.detach()], 1)
        scale(columns[:, 0], columns[:, 1].detach(), torch.zeros(1))
        return columns[:, 0].sum()

    operator = define(scale_, mutates_args=["y", "workspace"], non_differentiable="workspace")
    operator.register_autograd(lambda ctx, g: (g * ctx.by, None, None), setup_context=setup)
    # With more sizes than Dynamo would compile one by one.
    for w in map(leaf, range(2, 12)):
        (found,) = torch.autograd.grad(run(function, operator, w), w)
        torch.testing.assert_close(found, w.detach())


def exponential(save):
    def exp_(y: Tensor, also: Tensor | None = None) -> None:
        np.exp(unseen(y), out=unseen(y))

    def backward(ctx, gradient, _):
        return gradient * (
            torch.cat(tensors_of(ctx.y)) if hasattr(ctx, "y") else ctx.saved_tensors[0]
        ), None

    operator = define(exp_, mutates_args=["y", "also"])
    operator.register_autograd(
        backward, setup_context=lambda ctx, inputs, output: save(ctx, inputs[0])
    )
    return operator


def save_new_values(ctx, y):
    ctx.mark_dirty(y)
    ctx.save_for_backward(y)


def tensors_of(kept):
    return kept if isinstance(kept, list) else [kept]


SAVES_OF_A_COPY = {
    "saved": lambda ctx, y: ctx.save_for_backward(y.clone()),
    "in a list": lambda ctx, y: setattr(ctx, "y", [y.clone()]),
    "as an attribute": lambda ctx, y: setattr(ctx, "y", y.clone()),
}
PARTS = {"whole": lambda y: y, "view": lambda y: y[1:]}


def squared_exponential(operator, w, part=PARTS["whole"]):
    y = w * 1
    operator(part(y), torch.zeros(1, dtype=w.dtype))
    return (y * y).sum()


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("save", [save_new_values, SAVES_OF_A_COPY["saved"]])
def test_the_new_values_may_be_saved(run, save, part):
    w, twin = leaf(3), leaf(3)
    run(lambda op, w: squared_exponential(op, w, PARTS[part]), exponential(save), w).backward()
    squared_exponential(lambda y, _: y.exp_(), twin, PARTS[part]).backward()
    torch.testing.assert_close(w.grad, twin.grad)


@pytest.mark.parametrize("part", PARTS)
def test_new_values_that_are_marked_dirty_have_their_history_and_no_copy(route, part):
    operator, saved = route(exponential(save_new_values)), []
    assert torch.autograd.gradgradcheck(
        lambda w: squared_exponential(operator, w, PARTS[part]), leaf(3)
    )
    y = PARTS[part](leaf(3) * 1)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.data_ptr()) or t, lambda t: t
    ):
        operator(y, torch.zeros(1))
    assert saved == [y.data_ptr()]


@pytest.mark.parametrize("part", PARTS)
def test_a_later_write_to_those_values_is_noticed(route, part):
    y = leaf(3) * 1
    route(exponential(save_new_values))(PARTS[part](y), torch.zeros(1))
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.mul_(2).sum().backward()


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("save", SAVES_OF_A_COPY)
def test_a_second_derivative_through_a_saved_copy_raises(route, save, part):
    operator, w = route(exponential(SAVES_OF_A_COPY[save])), leaf(3)
    y = w * 1
    operator(PARTS[part](y), torch.zeros(1))
    # The gradient that reaches the operator is constant, and another term leads to `w`.
    (first,) = torch.autograd.grad(y.sum() + (w * w).sum(), w, create_graph=True)
    torch.testing.assert_close(first[1:], (w.exp() + 2 * w)[1:])
    with pytest.raises(RuntimeError, match=r"second derivative of test::op\d+ .* ctx.mark_dirty"):
        torch.autograd.grad(first.sum(), w)


def test_a_saved_mask_does_not_stop_a_second_derivative(route):
    def relu_(y: Tensor) -> None:
        y.relu_()

    operator = define(relu_, mutates_args=["y"])
    operator.register_autograd(
        lambda ctx, gradient: gradient * ctx.saved_tensors[0],
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0] > 0),
    )
    assert torch.autograd.gradgradcheck(
        lambda w: squared_exponential(lambda y, _: route(operator)(y), w), leaf(3)
    )


def test_a_view_from_a_function_is_not_called_a_leaf(route):
    class Passing(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.detach().clone().view_as(x))
        backward = staticmethod(lambda _, gradient: gradient)

    operator, y = define(triple_, mutates_args=["y"]), Passing.apply(leaf(1))
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"'y', a view that an autograd.Function .* clone"):
            route(operator)(y)
        operator.register_autograd(lambda _, gradient: gradient * 3)
    assert y.item() == 0.5


def test_an_earlier_save_of_the_argument_is_noticed(route):
    operator = define(triple_, mutates_args=["y"])
    operator.register_autograd(lambda _, gradient: gradient * 3)
    loss = (y := leaf(1) * 1).square()
    route(operator)(y)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def tripled(operators, w):
    operators["triple"](y := w * 1)
    return y


def tripled_view(operators, w):
    y = w * 1
    operators["triple"](y[:1])
    return y


def written(operators, w):
    operators["write"](out := torch.empty_like(w), w)
    return out


def gathered(operators, w):
    return operators["gather"]([None, w])


@pytest.mark.parametrize("function", [tripled, tripled_view, written, gathered])
def test_without_a_formula_the_forward_runs_and_backward_raises(run, function):
    def write(out: Tensor, x: Tensor) -> None:
        unseen(out)[...] = unseen(x) * 3

    operator = {
        "triple": lambda: define(triple_, mutates_args=["y"]),
        "write": lambda: define(write, mutates_args=["out"]),
        "gather": lambda: define(lambda xs: xs[1] * 3, schema="(Tensor?[] xs) -> Tensor"),
    }[name := {written: "write", gathered: "gather"}.get(function, "triple")]()
    if function is gathered:
        operator.register_fake(lambda xs: torch.empty_like(xs[1]))
    result = run(lambda op, w: function({name: op}, w), operator, leaf(2))
    assert result[0].item() == 1.5
    with pytest.raises(RuntimeError, match=r"test::op\d+, but no autograd formula"):
        result.sum().backward()


def test_a_result_that_the_loss_does_not_use_needs_no_formula(run):
    def function(operator, w):
        return (w * 2).sum(), tripled({"triple": operator}, w)

    run(function, define(triple_, mutates_args=["y"]), w := leaf(2))[0].backward()
    assert w.grad.tolist() == [2, 2]


def test_a_view_that_torch_would_not_let_be_written(route):
    packed = leaf(4) * 1
    route(define(triple_, mutates_args=["y"]))(packed.chunk(2)[0])
    assert packed[0].item() == 1.5
    with pytest.raises(RuntimeError, match="no autograd formula"):
        packed.sum().backward()


@pytest.mark.parametrize("part", [lambda w: w, lambda w: w[:1]], ids=["leaf", "view"])
def test_a_leaf_may_be_written_unless_a_gradient_would_be_lost(route, part):
    def step(w: Tensor, update: Tensor) -> None:
        unseen(w)[...] -= unseen(update)

    operator, w = define(step, mutates_args=["w"]), leaf(1)
    route(operator)(part(w), torch.ones(1).double())
    assert w.item() == -0.5 and w.is_leaf
    with pytest.raises(RuntimeError, match="'w', a leaf that requires grad"):
        route(operator)(part(w), leaf(1))
    operator.register_autograd(lambda _, gradient: (gradient, -gradient))
    with pytest.raises(RuntimeError, match="'w', a leaf that requires grad"):
        route(operator)(part(w), torch.ones(1).double())
    assert w.item() == -0.5


def store(cache: Tensor, x: Tensor) -> None:
    unseen(cache)[...] = unseen(x)


@needs_torch("2.5")  # before, custom_op cannot write to an inference tensor
def test_an_inference_tensor_is_written_with_a_warning(route):
    operator, x = route(define(store, mutates_args=["cache"])), leaf(3)
    cache = torch.inference_mode()(torch.zeros_like)(x)
    with pytest.warns(UserWarning, match="no gradient flows"):
        operator(cache, x)
    assert torch.equal(cache, x)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("cut", [iter, lambda it: it.chunk(2), torch.no_grad()(lambda it: [it[0]])])
def test_a_write_that_would_drop_its_gradient_is_refused(route, cut):
    operator, buffer, x = route(define(store, mutates_args=["cache"])), torch.zeros(2, 3), leaf(3)
    for row in cut(buffer):
        with pytest.raises(RuntimeError, match="cannot give a history; pass a plain slice"):
            operator(row, x)
    assert not buffer.any()
    # None of these has a gradient to drop.
    declared = route(define(store, mutates_args=["cache"], non_differentiable="cache"))
    for call, cache, value in (
        (operator, buffer.long(), x),
        (operator, buffer.clone(), x.detach()),
        (declared, buffer.clone(), x),
    ):
        call(next(iter(cut(cache))), value)
        assert cache[0, 2] >= 1


@needs_torch("2.7")
def test_an_autocast_rule_leaves_the_mutated_argument_and_the_keywords_alone(run):
    def add_(total: Tensor, x: Tensor, *, times: int = 1) -> None:
        assert (total.dtype, x.dtype) == (torch.float32, torch.bfloat16)
        total.add_(x * times)

    def function(add, total, x):
        with torch.autocast("cpu"):
            add(total, x, times=3)

    operator = define(add_, mutates_args=["total"])
    torch.library.register_autocast(operator._opoverload.name(), "cpu", torch.bfloat16)
    run(function, operator, total := torch.full((1,), 1001.0), torch.ones(1))
    assert total.item() == 1004


@pytest.mark.parametrize("part", [lambda x: x, lambda x: x[:2]])
def test_marks_on_a_mutated_argument_hold(run, part):
    def count(x: Tensor, total: Tensor) -> Tensor:
        unseen(total)[...] += 1
        return x * 2

    def setup(ctx, inputs, output):
        ctx.mark_dirty(inputs[1])
        ctx.mark_non_differentiable(inputs[1])

    operator, x, total = define(count, mutates_args=["total"]), leaf(2), torch.zeros(3)
    operator.register_fake(lambda x, total: torch.empty_like(x))
    operator.register_autograd(lambda ctx, gradient, _: (gradient * 2, None), setup_context=setup)
    for _ in range(2):
        run(lambda count, x, total: count(x, part(total)), operator, x, total).sum().backward()
    assert (x.grad.tolist(), total[0], total.requires_grad) == ([4, 4], 2, False)


def test_a_sparse_tensor_may_be_saved(route):
    def setup(ctx, inputs, output):
        ctx.save_for_backward(torch.full((2,), 3.0).to_sparse())

    operator, w = define(triple_, mutates_args=["y"]), leaf(2)
    operator.register_autograd(
        lambda ctx, gradient: gradient * ctx.saved_tensors[0].to_dense(), setup_context=setup
    )
    for y in (w * 1, (w * 1)[:]):
        route(operator)(y)
        assert torch.autograd.grad(y.sum(), w)[0].tolist() == [3, 3]


@pytest.mark.once
@pytest.mark.parametrize("run", ["inductor"], indirect=True)
def test_with_inductor(run):
    """It takes seconds for each graph, so only these run."""
    for function in (whole, parts_of_one):
        test_the_gradient_is_that_of_torchs_own_in_place_operators(run, function)
    test_without_a_formula_the_forward_runs_and_backward_raises(run, tripled)
