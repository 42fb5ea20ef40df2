"""The kernels of kernels.cpp as torch operators that train, compile and export."""

import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torch_dlpack_ext import LazyKernel, custom_op

HERE = Path(__file__).parent


@functools.cache
def kernels() -> Any:
    import tvm_ffi.cpp

    sources, folder = [str(HERE / "kernels.cpp")], str(HERE / "build")
    return tvm_ffi.cpp.load("operators", cpp_files=sources, build_directory=folder)


# As with torch.library.custom_op.
@custom_op("example::rmsnorm_", mutates_args=("out",))
def rmsnorm_(out: Tensor, x: Tensor, weight: Tensor, eps: float = 1e-6) -> None:
    kernels().rmsnorm(out, x, weight, eps)


# With no Python around the kernel. Each allocates `out`, and returns it.
rmsnorm = custom_op(
    "example::rmsnorm",
    LazyKernel(lambda: kernels().rmsnorm),
    schema="(Tensor(a!) out, Tensor x, Tensor weight, float eps) -> ()",
    outputs={"out": "x"},
)
silu = custom_op(
    "example::silu",
    LazyKernel(lambda: kernels().silu),
    schema="(Tensor(a!) out, Tensor x) -> ()",
    outputs={"out": "x"},
)
silu_backward = custom_op(
    "example::silu_backward",
    LazyKernel(lambda: kernels().silu_backward),
    schema="(Tensor(a!) out, Tensor gradient, Tensor x) -> ()",
    outputs={"out": "x"},
)

# In place.
rotary_ = custom_op(
    "example::rotary_",
    LazyKernel(lambda: kernels().rotary),
    schema="(Tensor(a!) query, Tensor(b!) key, Tensor cos, Tensor sin) -> ()",
)


def save_for_norm(ctx: Any, inputs: tuple[Any, ...], output: Tensor | None) -> None:
    *_, x, weight, ctx.eps = inputs
    ctx.save_for_backward(x, weight)
    ctx.save_for_forward(x, weight)


def rmsnorm_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
    x, weight = ctx.saved_tensors
    scale = torch.rsqrt(x.square().mean(-1, keepdim=True) + ctx.eps)
    normed, weighted = x * scale, gradient * weight
    for_x = scale * (weighted - normed * (weighted * normed).mean(-1, keepdim=True))
    return for_x, (gradient * normed).sum_to_size(weight.shape), None


def rmsnorm_tangent(ctx: Any, of_x: Tensor, of_weight: Tensor, _: None) -> Tensor:
    x, weight = ctx.saved_tensors
    scale = torch.rsqrt(x.square().mean(-1, keepdim=True) + ctx.eps)
    normed = x * scale
    of_normed = scale * (of_x - normed * (of_x * normed).mean(-1, keepdim=True))
    return of_normed * weight + normed * of_weight


def save_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)
    ctx.save_for_forward(*inputs)


def silu_gradient(ctx: Any, gradient: Tensor) -> Tensor:
    return silu_backward(gradient.contiguous(), *ctx.saved_tensors)


def curvature_of_silu(x: Tensor) -> Tensor:
    sigmoid = x.sigmoid()
    return sigmoid * (1 - sigmoid) * (2 + x * (1 - 2 * sigmoid))


def silu_backward_gradients(ctx: Any, outer: Tensor) -> tuple[Tensor, Tensor]:
    gradient, x = ctx.saved_tensors
    return silu_backward(outer.contiguous(), x), outer * gradient * curvature_of_silu(x)


def silu_backward_tangent(ctx: Any, of_gradient: Tensor, of_x: Tensor) -> Tensor:
    gradient, x = ctx.saved_tensors
    return silu_backward(of_gradient.contiguous(), x) + of_x * gradient * curvature_of_silu(x)


def save_angles(ctx: Any, inputs: tuple[Tensor, ...], output: None) -> None:
    if any(ctx.needs_input_grad[2:]):
        raise ValueError("rotary_ has no gradient for its angles; pass their detach()")
    ctx.save_for_backward(*inputs[2:])


# A kernel that writes in place gets the gradient of each argument that it has written.
def rotary_gradients(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None, None]:
    cos, sin = ctx.saved_tensors
    query, key = (each.clone(memory_format=torch.contiguous_format) for each in gradients)
    rotary_(query, key, cos, -sin)
    return query, key, None, None


rmsnorm.register_autograd(rmsnorm_gradients, setup_context=save_for_norm)
rmsnorm_.register_autograd(
    lambda ctx, for_out: (None, *rmsnorm_gradients(ctx, for_out)), setup_context=save_for_norm
)
silu.register_autograd(silu_gradient, setup_context=save_inputs)
silu_backward.register_autograd(silu_backward_gradients, setup_context=save_inputs)
rotary_.register_autograd(rotary_gradients, setup_context=save_angles)

# For forward mode. An elementwise function's tangent has the same formula as its gradient.
rmsnorm.register_jvp(rmsnorm_tangent)
silu.register_jvp(silu_gradient)
silu_backward.register_jvp(silu_backward_tangent)
