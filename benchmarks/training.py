"""An operator's gradient against an autograd.Function around the same kernel."""

import functools
import types
from typing import Any

import torch
from torch import Tensor

from torch_dlpack_ext import custom_op

from . import llama
from .timing import Row, Timer, compare, statement

CHAIN = 100


def function_of(forward: Any, backward: Any) -> Any:
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Kernel", (torch.autograd.Function,), methods).apply  # type: ignore[attr-defined]


def empty_kernels() -> list[Row]:
    import tvm_ffi

    nop = tvm_ffi.get_global_func("testing.nop")

    def passed_on(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient

    def allocating(ctx: Any, x: Tensor) -> Tensor:
        nop(out := torch.empty_like(x), x)
        ctx.save_for_backward(x)
        return out

    def save_input(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0])

    def in_place(ctx: Any, x: Tensor) -> Tensor:
        nop(x)
        ctx.mark_dirty(x)
        return x

    schema = "(Tensor(a!) out, Tensor x) -> ()"
    ours = custom_op("train::op", nop, mutates_args=["out"], schema=schema, outputs={"out": "x"})
    ours_ = custom_op("train::op_", nop, mutates_args=["x"], schema="(Tensor(a!) x) -> ()")
    ours.register_autograd(passed_on, setup_context=save_input)
    ours_.register_autograd(passed_on)
    x, gradient = torch.ones(2, 3, 4, requires_grad=True), torch.ones(2, 3, 4)

    def forward(function: Any) -> Timer:
        return statement("f(x)", 2000, f=function, x=x)

    def chain(function: Any, step: str = "y = f(y)") -> Timer:
        code = f"y = x.clone()\nfor _ in range({CHAIN}): {step}\ny.backward(g)"
        timer = statement(code, 10, f=function, x=x, g=gradient)
        return lambda: timer() / CHAIN

    class ByHand(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: ours(x))
        setup_context, backward = staticmethod(save_input), staticmethod(passed_on)

    def transformed(function: Any) -> Timer:
        return statement("f(x)", 100, f=torch.func.grad(lambda x: function(x).sum()), x=gradient)

    peer, peer_ = function_of(allocating, passed_on), function_of(in_place, passed_on)
    return [
        compare("forward, which saves its input", forward(ours), forward(peer), 1.02),
        compare(f"forward and backward, in a chain of {CHAIN}", chain(ours), chain(peer), 1.05),
        compare("the same, in place", chain(ours_, "f(y)"), chain(peer_, "f(y)"), 0.9),
        compare(
            "`torch.func.grad`, against a Function around the operator",
            transformed(ours),
            transformed(ByHand.apply),
            1.25,
        ),
    ]


def as_functions(example: Any) -> Any:
    """The example's kernels and formulas, as a training library would wrap them."""
    kernels = example.kernels()
    rmsnorm, silu, silu_backward, rotary = (
        kernels.rmsnorm,
        kernels.silu,
        kernels.silu_backward,
        kernels.rotary,
    )

    def norm(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        rmsnorm(out := torch.empty_like(x), x, weight, eps)
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return out

    def activate(ctx: Any, x: Tensor) -> Tensor:
        silu(out := torch.empty_like(x), x)
        ctx.save_for_backward(x)
        return out

    def activate_backward(ctx: Any, gradient: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        silu_backward(out := torch.empty_like(x), gradient.contiguous(), x)
        return out

    def rotate(ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Any:
        rotary(query, key, cos, sin)
        ctx.mark_dirty(query, key)
        ctx.save_for_backward(cos, sin)
        return query, key

    def rotate_backward(ctx: Any, *gradients: Tensor) -> Any:
        cos, sin = ctx.saved_tensors
        query, key = (each.clone(memory_format=torch.contiguous_format) for each in gradients)
        rotary(query, key, cos, -sin)
        return query, key, None, None

    return types.SimpleNamespace(
        rmsnorm=function_of(norm, example.rmsnorm_gradients),
        silu=function_of(activate, activate_backward),
        rotary_=function_of(rotate, rotate_backward),
    )


def llama_step() -> Row:
    example, tokens = llama.example(), torch.randint(50, (2, 8))
    original = llama.Logits(llama.small_llama(layers=2, hidden=32))

    def step(operators: Any) -> Timer:
        model = llama.with_kernels(original, operators)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
        return statement("f()", 10, f=functools.partial(llama.train_step, model, optimizer, tokens))

    ours, peer = step(example), step(as_functions(example))
    return compare("a training step of a Llama at hidden size 32", ours, peer, 0.93, rounds=201)


def run() -> dict[str, list[Row]]:
    title = f"Gradients, against `autograd.Function` on torch {torch.__version__}"
    return {title: [*empty_kernels(), llama_step()]}
