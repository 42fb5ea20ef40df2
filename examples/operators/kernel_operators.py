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
    mutates_args=("out",),
    schema="(Tensor(a!) out, Tensor x, Tensor weight, float eps) -> ()",
    outputs={"out": "x"},
)
silu = custom_op(
    "example::silu",
    LazyKernel(lambda: kernels().silu),
    mutates_args=("out",),
    schema="(Tensor(a!) out, Tensor x) -> ()",
    outputs={"out": "x"},
)
silu_backward = custom_op(
    "example::silu_backward",
    LazyKernel(lambda: kernels().silu_backward),
    mutates_args=("out",),
    schema="(Tensor(a!) out, Tensor gradient, Tensor x) -> ()",
    outputs={"out": "x"},
)


def save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*(each for each in inputs if isinstance(each, Tensor)))
    ctx.numbers = [each for each in inputs if not isinstance(each, Tensor)]


def rmsnorm_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
    (x, weight), (eps,) = ctx.saved_tensors, ctx.numbers
    scale = torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    normed, weighted = x * scale, gradient * weight
    for_x = scale * (weighted - normed * (weighted * normed).mean(-1, keepdim=True))
    return for_x, (gradient * normed).sum_to_size(weight.shape), None


def silu_gradient(ctx: Any, gradient: Tensor) -> Tensor:
    return silu_backward(gradient.contiguous(), *ctx.saved_tensors)


rmsnorm.register_autograd(rmsnorm_gradients, setup_context=save_inputs)
silu.register_autograd(silu_gradient, setup_context=save_inputs)
