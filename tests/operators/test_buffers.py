"""Mutated arguments that carry no gradient, with `non_differentiable` and without."""

import copy
import typing
import weakref

import pytest
import torch
from torch import Tensor

from support.operators import define, leaf, unseen


def record_(peak: Tensor, x: Tensor) -> None:
    unseen(peak)[...] = max(unseen(peak).max(), unseen(x).max())


def squared(peak: Tensor, x: Tensor) -> Tensor:
    record_(peak, x)
    return x * x


def squaring(saves=True, **options):
    """Its backward returns None for the buffer, and ignores a gradient for it."""

    def backward(ctx, gradient, *for_peak):
        assert len(for_peak) == ("non_differentiable" not in options)
        return None, 2 * gradient * (ctx.saved_tensors[0] if saves else 1)

    def setup(ctx, inputs, output):
        ctx.save_for_backward(*inputs[1:] * saves)

    operator = define(squared, mutates_args=["peak"], **options)
    operator.register_fake(lambda peak, x: torch.empty_like(x))
    operator.register_autograd(backward, setup_context=setup)
    return operator


@pytest.mark.parametrize("part", [lambda t: t, lambda t: t[:1]], ids=["whole", "view"])
@pytest.mark.parametrize("has_formula", [False, True])
def test_a_declared_buffer_gets_no_history(run, has_formula, part):
    def step(operator, peak, w):
        result = operator(part(peak), y := w * 2)
        return ((y * y if result is None else result) / peak[0]).sum()

    declared = {"non_differentiable": ["peak"]}
    operator = (
        squaring(**declared) if has_formula else define(record_, mutates_args=["peak"], **declared)
    )
    peak, w = torch.zeros(2, dtype=torch.double), leaf(2)
    for _ in range(3):
        version = peak._version
        run(step, operator, peak, w).backward()
        assert (peak.requires_grad, peak[0], peak._version > version) == (False, 3, True)
    torch.testing.assert_close(w.grad, 8 * w.detach())
    assert torch.equal(copy.deepcopy(peak), peak)


def test_so_it_keeps_no_graph(route):
    operator = define(record_, mutates_args=["peak"], non_differentiable="peak")
    peak, activation = torch.zeros(1), leaf(2).exp()
    alive = weakref.ref(activation)
    route(operator)(peak, activation.sin())
    del activation
    assert alive() is None


def test_a_list_of_buffers_beside_an_argument_that_has_a_gradient(route):
    def kernel(counts: typing.Sequence[Tensor], y: Tensor) -> None:
        unseen(y)[...] *= 3
        counts[0].add_(1)

    operator = define(kernel, mutates_args=["counts", "y"], non_differentiable=["counts"])
    operator.register_autograd(lambda _, for_y: (None, for_y * 3))
    count, w = torch.zeros(1), leaf(1)
    route(operator)([count], y := w * 1)
    y.backward()
    assert (w.grad.item(), count.item(), count.requires_grad) == (3, 1, False)


def test_an_earlier_save_of_the_buffer_is_noticed(route):
    loss = (leaf(1) * (peak := torch.ones(1))).sum()
    route(squaring(non_differentiable=["peak"]))(peak, leaf(1))
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_a_buffer_may_be_a_parameter_but_may_have_no_history(route):
    operator = route(squaring(non_differentiable=["peak"]))
    operator(peak := leaf(1), 4 * leaf(1)).backward()
    assert (peak.item(), peak.is_leaf, peak.grad) == (2, True, None)
    with pytest.raises(RuntimeError, match="'peak', which is non_differentiable but has a history"):
        operator(peak * 1, leaf(1))


@pytest.mark.parametrize("name", ["x", "out", "nothing"])
def test_only_a_mutated_argument_can_be_declared(name):
    schema = "(Tensor(a!) out, Tensor(b!) peak, Tensor x) -> ()"
    with pytest.raises(ValueError, match=rf"has '{name}'.* \['peak'\]"):
        define(
            print, schema=schema, mutates_args=None, outputs={"out": "x"}, non_differentiable=[name]
        )


REMEDY = r"test::op\d+.* If 'peak' is a buffer .* non_differentiable"


def test_without_the_declaration_backward_names_the_remedy(run):
    def step(operator, peak, w):
        operator(peak, y := w * 2)
        return (y / peak).sum()

    loss = run(step, define(record_, mutates_args=["peak"]), torch.zeros(1), leaf(2))
    with pytest.raises(RuntimeError, match=REMEDY):
        loss.backward()


@pytest.mark.parametrize("saves", [True, False])
@pytest.mark.parametrize("part", [lambda t: t, lambda t: t[:1]], ids=["whole", "view"])
def test_so_does_the_second_step_with_a_formula(route, saves, part):
    operator, peak, w = route(squaring(saves)), torch.zeros(2), leaf(1)
    result = operator(part(peak), w.sin())
    result.backward(retain_graph=True)
    result.backward()
    with pytest.raises(RuntimeError, match=f"a second time.* {REMEDY}"):
        operator(part(peak), w.sin()).backward()


@pytest.mark.parametrize("part", [lambda t: t, lambda t: t[:1]], ids=["whole", "view"])
def test_the_pile_of_graphs_has_a_limit(route, part):
    operator, peak = route(define(record_, mutates_args=["peak"])), torch.zeros(2)
    for _ in range(1000):
        operator(part(peak.mul_(0.5)), w := leaf(1))
    with pytest.raises(
        RuntimeError, match=r"'peak'.* 1,000 writes.* non_differentiable.* torch.no_grad"
    ):
        operator(part(peak), w * 8)
    assert peak[0] == 0.5
    with pytest.raises(RuntimeError, match="no autograd formula"):
        torch.autograd.grad(peak.sum(), w)  # the graph has not been cut
    for _ in range(1001):
        operator(part(peak.detach_()), w)
