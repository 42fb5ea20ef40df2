"""Calls the operator of norm.cpp, once that has been compiled to norm.so."""

import torch

from torch_dlpack_ext import load_operators

ops = load_operators("tutorial", "norm.so")
print(ops.rmsnorm(torch.full((2, 2), 3.0), torch.tensor([1.0, 2.0]), 0).tolist())
try:
    torch.ops.tutorial.rmsnorm(torch.ones(2, 4), torch.ones(3))
except ValueError as error:
    print(error)
