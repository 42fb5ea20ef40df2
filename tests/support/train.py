"""Trains a small model through a tvm-ffi kernel. Prints the table's owner, then each loss."""

import os
import sys

import torch
import tvm_ffi

import torch_dlpack_ext

mode, kernel_path = sys.argv[1:]
kernel = tvm_ffi.load_module(kernel_path).multiply_add


@torch.library.custom_op("demo::multiply_add", mutates_args=())
def custom_op(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> torch.Tensor:
    return kernel(a.contiguous(), b.contiguous(), c.contiguous())


custom_op.register_fake(lambda a, b, c: a.new_empty(a.shape))
multiply_add = custom_op if mode == "compile" else kernel


class Gate(torch.autograd.Function):
    """a * b + a"""

    @staticmethod
    def forward(context, a, b):
        context.save_for_backward(a, b)
        return multiply_add(a, b, a)

    @staticmethod
    def backward(context, gradient):
        a, b = context.saved_tensors
        gradient = gradient.contiguous()
        return multiply_add(gradient, b, gradient), multiply_add(gradient, a, torch.zeros_like(a))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.value, self.gate = torch.nn.Linear(4, 8), torch.nn.Linear(4, 8)
        self.head = torch.nn.Linear(8, 1)

    def forward(self, x):
        return self.head(Gate.apply(self.value(x), self.gate(x)))


torch.manual_seed(0)
model, rank = Model(), 0
if mode == "compile":
    model = torch.compile(model, fullgraph=True)
if mode == "ddp":
    torch.distributed.init_process_group("gloo")
    model, rank = torch.nn.parallel.DistributedDataParallel(model), torch.distributed.get_rank()
inputs = torch.randn(2, 32, 4)[rank]
optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
for _ in range(30):
    optimizer.zero_grad()
    loss = (model(inputs) - inputs[:, :1] * inputs[:, 1:2]).square().mean()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
if rank == 0:
    print(torch_dlpack_ext.status().owner, *losses)
if mode == "ddp":
    torch.distributed.barrier()
    # Now and then one of gloo's threads aborts an ordinary exit, also on stock torch.
    sys.stdout.flush()
    os._exit(0)
