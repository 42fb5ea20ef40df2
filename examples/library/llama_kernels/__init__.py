"""The norm, the activation and the rotary embedding of a Llama, as torch operators."""

from pathlib import Path
from typing import Any

from torch import Tensor

from torch_dlpack_ext import load_operators

PATH = Path(__file__).with_name("kernels.so")
_operators = load_operators("llama_kernels", PATH)
rmsnorm, silu, rotary_ = _operators.rmsnorm, _operators.silu, _operators.rotary_


def _save_input(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _silu_gradient(ctx: Any, gradient: Tensor) -> Tensor:
    (x,) = ctx.saved_tensors
    return gradient * x.sigmoid() * (1 + x * (1 - x.sigmoid()))


silu.register_autograd(_silu_gradient, setup_context=_save_input)
