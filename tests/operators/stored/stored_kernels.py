"""The operators that the files in this folder name."""

import torch

from torch_dlpack_ext import custom_op


@custom_op("stored::double", mutates_args=["out"], outputs={"out": "x"})
def double(out: torch.Tensor, x: torch.Tensor) -> None:
    torch.mul(x, 2, out=out)


@custom_op("stored::split", mutates_args=["low", "high"], outputs={"low": "x", "high": "x"})
def split(low: torch.Tensor, high: torch.Tensor, x: torch.Tensor, *, by: float = 1.0) -> None:
    torch.sub(x, by, out=low)
    torch.add(x, by, out=high)


@custom_op("stored::put", mutates_args=["out"])
def put(out: torch.Tensor, x: torch.Tensor) -> None:
    out.copy_(x)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.operator = double

    def forward(self, x, cache):
        doubled = self.operator(x, out=cache[1])
        low, high = split(doubled, by=3.0, low=torch.empty_like(x), high=torch.empty_like(x))
        put(cache[2], high)
        return double(low)
