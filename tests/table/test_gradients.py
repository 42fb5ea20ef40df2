"""Autograd does not take over an exported tensor and add to it."""

import gc
import threading

import numpy as np
import pytest
import torch
import tvm_ffi

from support import echo
from torch_dlpack_ext import from_dlpack

pytestmark = pytest.mark.contract

KEEPERS = {
    "tvm_ffi.from_dlpack": lambda gradient: np.from_dlpack(tvm_ffi.from_dlpack(gradient)),
    "echo": echo,
    "from_dlpack": from_dlpack,
    "numpy": np.from_dlpack,
    "an alias of the result": lambda gradient: echo(gradient).detach().numpy(),
    "another dtype of the result": lambda gradient: (
        echo(gradient).view(torch.int32).view(torch.float32)
    ),
    "a view of the result": lambda gradient: echo(gradient)[:],
    "a result of the result": lambda gradient: echo(echo(echo(gradient))),
}


def accumulate_twice(gradients):
    """Each gradient is handed to autograd with no other reference to it."""

    class Handing(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x * 3)
        backward = staticmethod(lambda *_: gradients.pop())

    leaf = torch.ones(2, requires_grad=True)
    for _ in range(2):
        Handing.apply(leaf).sum().backward()
    assert leaf.grad.tolist() == [6, 6]


@pytest.mark.parametrize("keep", KEEPERS)
@pytest.mark.parametrize("part", [lambda t: t, lambda t: t[:], lambda t: t[1:]])
@pytest.mark.parametrize("collects", [True, False])
def test_a_tensor_that_was_exported_before_the_pass_is_not_added_to(keep, part, collects):
    gradients = [torch.full((2,), 3.0) for _ in range(2)]
    kept = [KEEPERS[keep](part(gradient)) for gradient in gradients]
    if collects:
        gc.collect()
    accumulate_twice(gradients)
    assert {value for each in kept for value in each.tolist()} == {3}


@pytest.mark.parametrize("keep", KEEPERS)
@pytest.mark.parametrize("where", ["hook", "function", "thread"])
def test_an_exported_gradient_is_not_added_to(keep, where):
    class Tripled(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x * 3)

        @staticmethod
        def backward(_, gradient):
            kept.append(KEEPERS[keep](result := gradient * 3))
            return result

    def train():
        for _ in range(2):
            (leaf * 3 if where == "hook" else Tripled.apply(leaf)).sum().backward()

    kept, leaf = [], torch.ones(2, requires_grad=True)
    if where == "hook":
        leaf.register_hook(lambda gradient: kept.append(KEEPERS[keep](gradient)))
    if where == "thread":
        (thread := threading.Thread(target=train)).start()
        thread.join()
    else:
        train()
    assert ([each.tolist() for each in kept], leaf.grad.tolist()) == ([[3, 3]] * 2, [6, 6])


@pytest.mark.parametrize("keep", KEEPERS)
def test_nor_is_one_whose_view_was_exported_before_a_collection(keep):
    def hook(gradient):
        kept.append(KEEPERS[keep](gradient[:2]))
        gc.collect()

    kept, leaf = [], torch.ones(3, requires_grad=True)
    leaf.register_hook(hook)
    for _ in range(2):
        (leaf * 3).sum().backward()
    assert [each.tolist() for each in kept] == [[3, 3]] * 2


def test_a_gradient_that_a_kernel_only_used_is_still_taken_over():
    addresses, leaf = [], torch.ones(2, requires_grad=True)
    leaf.register_hook(lambda gradient: addresses.append(echo(gradient).data_ptr()))
    (leaf * 3).sum().backward()
    assert addresses == [leaf.grad.data_ptr()]


def test_autograd_does_not_add_into_memory_that_the_exported_tensor_has_left():
    class Exporting(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())

        @staticmethod
        def backward(_, gradient):
            result = gradient * 7
            alias = result.detach()
            kept.append(np.from_dlpack(alias))
            alias.set_()
            return result

    kept, leaf = [], torch.ones(2, requires_grad=True)
    shared = leaf * 1
    (shared * 100 + Exporting.apply(shared)).sum().backward()
    assert (kept[0].tolist(), leaf.grad.tolist()) == ([7, 7], [107, 107])
