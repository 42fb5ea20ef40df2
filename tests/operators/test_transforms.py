"""torch.func and forward mode, held against the same function in torch's own operators."""

import random

import pytest
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vjp, vmap

from support import needs_torch
from support.operators import FORMS, define, leaf, unseen
from torch_dlpack_ext import status

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")
X, W = leaf(3).detach(), leaf(3).detach().flip(0)


def reference(x, w=None, *, scale=2.0):
    return x**3 * (1 if w is None else w) * scale


def cubing(has_jvp=True, has_rule=False):
    """Its kernel works behind autograd's back, and its formulas call the operator itself."""

    def kernel(out: Tensor, x: Tensor, w: Tensor | None = None, *, scale: float = 2.0) -> None:
        unseen(out)[...] = reference(unseen(x), w if w is None else unseen(w), scale=scale)

    def setup(ctx, inputs, keyword_only_inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)
        ctx.scale = keyword_only_inputs["scale"]

    def formula(ctx, for_x, for_w):
        x, w = ctx.saved_tensors
        first = 3 * operator(x, w, scale=ctx.scale) / x * for_x
        return first, None if w is None else operator(x, for_w, scale=ctx.scale)

    def rule(info, dims, *tensors, **options):
        batched = (
            each.expand(info.batch_size, *each.shape) if dim is None else each.movedim(dim, 0)
            for each, dim in zip(tensors, dims, strict=True)
        )
        return operator(*batched, **options), 0

    operator = define(kernel, mutates_args=["out"], outputs={"out": "x"})
    operator.register_autograd(lambda ctx, g: formula(ctx, g, g), setup_context=setup)
    if has_jvp:
        operator.register_jvp(lambda *args: sum(it for it in formula(*args) if it is not None))
    if has_rule:
        operator.register_vmap(rule)
    return operator


def total(function):
    return lambda *args: function(*args).sin().sum()


def under_plain_autograd(f):
    w = W.clone().requires_grad_()
    return torch.autograd.grad(grad(total(lambda x: f(x, w)))(X).square().sum(), w)


def only_the_outer_level(f):
    return grad(lambda w: grad(lambda y: (f(X, w) * y * y).sum())(X).sum())(W)


def partly_without_grad(f):
    return grad(lambda x: (torch.no_grad()(f)(x, W) * f(x, W)).sum())(X)


REVERSE = {
    "grad": lambda f: grad(total(f), (0, 1))(X, W),
    "without the optional": lambda f: grad(total(f))(X),
    "keywords": lambda f: grad(total(lambda x: f(w=W, x=x, scale=3.0)))(X),
    "vjp": lambda f: vjp(f, X, W)[1](W),
    "jacrev": lambda f: jacrev(f, (0, 1))(X, W),
    "nested grad": lambda f: grad(total(grad(total(f))))(X, W),
    "jacrev of jacrev": lambda f: jacrev(jacrev(f))(X, W),
    "per sample": lambda f: vmap(grad(total(f), 1), (1, None))(torch.stack([X, W], 1), W),
    "grad of vmap": lambda f: grad(total(vmap(f)))(torch.stack([X, W])),
    "under plain autograd": under_plain_autograd,
    "only the outer level": only_the_outer_level,
    "partly without grad": partly_without_grad,
}


def dual(f):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(f(forward_ad.make_dual(X, W), W)))


FORWARD = {
    "jvp": lambda f: jvp(f, (X, W), (W, X)),
    "without the optional": lambda f: jvp(f, (X,), (W,)),
    "jacfwd": lambda f: jacfwd(f, (0, 1))(X, W),
    "hessian": lambda f: hessian(total(f), (0, 1))(X, W),
    "jacfwd of jacfwd": lambda f: jacfwd(jacfwd(f), 1)(X, W),
    "jacrev of jacfwd": lambda f: jacrev(jacfwd(f))(X, W),
    "only the outer level": lambda f: jacfwd(lambda w: jacfwd(lambda y: f(X, w) * y)(X))(W),
    "dual tensors": dual,
}
# Torch 2.5 fails an assertion of its own when any operator's rule runs inside `grad`.
RULES = [False, pytest.param(True, marks=needs_torch("2.6"))]


@pytest.mark.parametrize("has_rule", RULES)
@pytest.mark.parametrize(
    ("transforms", "has_jvp"), [(REVERSE, False), (FORWARD, True)], ids=["reverse", "forward"]
)
def test_each_transform_in_each_form_of_call(transforms, has_jvp, has_rule):
    operator = cubing(has_jvp, has_rule)
    for name, transform in transforms.items():
        for form in FORMS.values():
            found, expected = transform(form(operator)), transform(reference)
            torch.testing.assert_close(
                found, expected, msg=lambda text, name=name: f"{name}: {text}"
            )


@pytest.mark.parametrize("transform", FORWARD)
def test_without_a_jvp_a_tangent_raises(transform):
    with pytest.raises(NotImplementedError, match="register_jvp"):
        FORWARD[transform](cubing(has_jvp=False))


def test_without_a_formula_a_gradient_raises():
    with pytest.raises(RuntimeError, match="no autograd formula"):
        grad(total(define(lambda x: x * 2, schema="(Tensor x) -> Tensor")))(X)


def test_lists_and_several_results():
    def products(xs, w):
        return [each * w for each in xs if each is not None], w.long(), 7

    def setup(ctx, inputs, output):
        saved = inputs[1], inputs[0][0], inputs[0][2]
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)

    def backward(ctx, gradients, *_):
        (w, x, y), (for_x, for_y) = ctx.saved_tensors, gradients
        return [for_x * w, None, for_y * w], for_x * x + for_y * y

    def tangents(ctx, of_xs, of_w):
        w, x, y = ctx.saved_tensors
        return [of_xs[0] * w + x * of_w, of_xs[2] * w + y * of_w], None, None

    def loss(f):
        return lambda x, w: torch.mul(*f([x, None, x.exp()], w)[0]).sum()

    operator = define(products, schema="(Tensor?[] xs, Tensor w) -> (Tensor[], Tensor, int)")
    operator.register_autograd(backward, setup_context=setup)
    operator.register_jvp(tangents)
    for transform in (
        lambda f: grad(f, (0, 1))(X, W),
        lambda f: grad(total(grad(f)), 1)(X, W),
        lambda f: jvp(f, (X, W), (W, X)),
    ):
        torch.testing.assert_close(transform(loss(operator)), transform(loss(products)))


@needs_torch("2.5")
def test_per_sample_gradients_of_a_list_with_a_rule():
    operator = define(lambda xs: xs[0] * xs[1], schema="(Tensor[] xs) -> Tensor")
    operator.register_autograd(
        lambda ctx, gradient: [gradient * each for each in ctx.saved_tensors[::-1]],
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[0]),
    )
    operator.register_vmap(lambda info, dims, xs: (operator(xs), 0))
    batch = torch.stack([X, W])
    found = vmap(grad(lambda x: operator([x, x.exp()]).sum()))(batch)
    torch.testing.assert_close(found, batch.exp() * (1 + batch))


def triple_(y: Tensor) -> None:
    unseen(y)[...] *= 3


@pytest.mark.parametrize("transform", ["grad", "nested grad", "jvp", "dual tensors"])
@pytest.mark.parametrize("has_formula", [True, False])
def test_an_operator_that_mutates_gets_a_clear_error(transform, has_formula):
    operator = define(triple_, mutates_args=["y"])
    if has_formula:
        operator.register_autograd(lambda _, gradient: gradient * 3)
    with pytest.raises(RuntimeError, match=r"test::op\d+ .* `outputs`"):
        (REVERSE | FORWARD)[transform](lambda x, w: operator(y := x * w) or y)
    with pytest.raises(RuntimeError, match="mutates 'y', which forward mode cannot follow"):
        operator.register_jvp(print)


def test_so_does_one_that_writes_to_a_buffer_which_the_function_may_have_saved():
    def record_(peak: Tensor, x: Tensor) -> None:
        unseen(peak)[...] += 1

    def function(x):
        triple(constant := torch.ones(1))  # a call that no level differentiates may write
        y = x * peak * constant
        record(peak, x)
        return y.sum()

    triple, peak = define(triple_, mutates_args=["y"]), torch.ones(1)
    record = define(record_, mutates_args=["peak"], non_differentiable=["peak"])
    with pytest.raises(RuntimeError, match=r"'peak', and a torch.func transform .* `outputs`"):
        torch.func.grad(function)(X)
    assert peak == 1


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiled_transforms(fullgraph, backend):
    operator = cubing()
    for name in ("grad", "nested grad", "per sample", "jvp", "dual tensors"):
        transform = (REVERSE | FORWARD)[name]
        compiled = torch.compile(transform, backend=backend, fullgraph=fullgraph)
        if name == "dual tensors" and fullgraph and not status().active:
            with pytest.raises(Exception, match="build our library"):
                compiled(operator)
        else:
            torch.testing.assert_close(compiled(operator), transform(reference))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_compiled_graph_drops_no_tangent(backend):
    with pytest.raises(Exception, match="register_jvp"):
        torch.compile(dual, backend=backend)(cubing(has_jvp=False))


def sine(saving):
    """Its formulas need a cosine. One way computes that with an operator that calls this one."""

    def make(function, setup):
        operator = define(function, schema="(Tensor x) -> Tensor")
        slope = lambda ctx: ctx.slope if hasattr(ctx, "slope") else ctx.saved_tensors[0]  # noqa: E731
        operator.register_autograd(lambda ctx, g: g * slope(ctx), setup_context=setup)
        operator.register_jvp(lambda ctx, tangent: tangent * slope(ctx))
        return operator

    def save(ctx, slope):
        ctx.save_for_backward(slope)
        ctx.save_for_forward(slope)

    setups = {
        "from the input": lambda ctx, inputs, output: save(ctx, inputs[0].cos()),
        "from the output": lambda ctx, inputs, output: save(ctx, output / inputs[0].tan()),
        "as an attribute": lambda ctx, inputs, output: setattr(ctx, "slope", inputs[0].cos()),
        "by an operator": lambda ctx, inputs, output: save(ctx, cosine(inputs[0])),
    }
    operator = make(lambda x: x.detach().sin(), setups[saving])
    cosine = make(
        lambda x: x.detach().cos(), lambda ctx, inputs, output: save(ctx, -operator(*inputs))
    )
    return operator


WRAPPERS = {
    "grad": lambda f: grad(total(f)),
    "vjp": lambda f: lambda x: vjp(f, x)[1](x.cos())[0],
    "jvp": lambda f: lambda x: jvp(f, (x,), (x.cos(),))[1],
    "jacrev": lambda f: lambda x: jacrev(f)(x).sum(0),
    "jacfwd": lambda f: lambda x: jacfwd(f)(x).sum(0),
    "vmap": lambda f: lambda x: vmap(f)(torch.stack([x, x * 1.1])).sum(0),
    "product": lambda f: lambda x: f(x) * x,
}


@pytest.mark.parametrize(
    "saving", ["from the input", "from the output", "as an attribute", "by an operator"]
)
def test_random_compositions_with_a_computed_tensor_saved(saving):
    operator, rng = sine(saving), random.Random(saving)
    assert grad(grad(operator))(torch.tensor(1.0)).item() == pytest.approx(-0.8415, abs=1e-4)
    torch.testing.assert_close(hessian(total(operator))(X), hessian(total(torch.sin))(X))
    with pytest.raises(RuntimeError, match=r"second derivative .* would be wrong"):
        grad(lambda x: torch.autograd.grad(operator(x), x, create_graph=True)[0])(X[0])
    for _ in range(40):
        names, functions = rng.choices([*WRAPPERS], k=rng.randint(1, 4)), (operator, torch.sin)
        for name in names:
            functions = [*map(WRAPPERS[name], functions)]
        torch.testing.assert_close(*(each(X) for each in functions), msg=str(names))


@pytest.mark.parametrize("transform", ["jvp", "dual tensors"])
def test_a_write_to_the_result_reaches_no_other_tangent(transform):
    def through(function):
        tangent = W.clone()
        if transform == "jvp":
            return jvp(function, (X - 2,), (tangent,)), tangent
        with forward_ad.dual_level():
            results = function(forward_ad.make_dual(X - 2, tangent))
            return [tuple(forward_ad.unpack_dual(each)) for each in results], tangent

    def writing(f):
        return lambda x: ((results := f(x))[0].relu_(), results[1], x * 1)

    operator = define(lambda x: (x + 1, x + 2), schema="(Tensor x) -> (Tensor, Tensor)")
    operator.register_jvp(lambda ctx, tangent: (tangent, tangent))
    expected = through(writing(lambda x: (x + 1, x + 2)))
    torch.testing.assert_close(through(writing(operator)), expected)


def test_a_jvp_may_call_the_operator_on_inputs_that_are_kept_in_a_tuple():
    operator = define(lambda x: x.detach().exp(), schema="(Tensor x) -> Tensor")
    keep = lambda ctx, inputs, output: setattr(ctx, "inputs", inputs)  # noqa: E731
    operator.register_autograd(print, setup_context=keep)
    operator.register_jvp(lambda ctx, tangent: operator(*ctx.inputs) * tangent)
    torch.testing.assert_close(jacfwd(jacfwd(operator))(X), jacfwd(jacfwd(torch.exp))(X))


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_tangent_passes_an_operator_whose_results_cannot_have_one(requires_grad):
    def function(x):
        check(x), count_(calls, x)
        return x[order(x)] * is_finite(x)

    order = define(lambda x: x.argsort(descending=True), schema="(Tensor x) -> Tensor")
    is_finite = define(lambda x: bool(x.isfinite().all()), schema="(Tensor x) -> bool")
    check, calls = define(lambda x: None, schema="(Tensor x) -> ()"), torch.zeros((), dtype=int)
    schema = "(Tensor(a!) calls, Tensor x) -> ()"
    count_ = define(lambda calls, x: unseen(calls).fill(1), schema=schema, mutates_args=None)
    assert torch.equal(jvp(function, (X,), (W,))[1], W.flip(0))
    with forward_ad.dual_level():
        result = function(forward_ad.make_dual(X.clone().requires_grad_(requires_grad), W))
        assert torch.equal(forward_ad.unpack_dual(result).tangent, W.flip(0))


@needs_torch("2.10")  # as does torch's own custom_op for a view
def test_the_tangent_of_a_view_is_a_view():
    operator = define(lambda x: x[1:], schema="(Tensor(a) x) -> Tensor(a)")
    operator.register_jvp(lambda ctx, tangent: tangent[1:])
    assert torch.equal(jvp(operator, (X,), (W,))[1], W[1:])
