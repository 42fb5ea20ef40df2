"""Declared operators on CUDA tensors, from C++ and from Python."""

import pytest
import torch

from support.declared import kernels_path, load_in_cpp
from support.gpu import needs_nvidia
from torch_dlpack_ext import load_operators


@pytest.fixture(params=[load_in_cpp, load_operators], ids=["C++", "Python"])
def ops(request):
    return request.param("declared", kernels_path())


def test_a_kernel_gets_the_current_stream_of_its_tensors_device(ops, device):
    x, side = torch.empty(1, device=device), torch.cuda.Stream(device)
    with torch.cuda.stream(side), torch.cuda.device(0):
        assert ops.stream(x) == ops.typed_stream(x) == side.cuda_stream != 0
    assert ops.stream(x) == ops.typed_stream(x) == 0


@needs_nvidia
def test_a_kernel_allocates_with_torch_on_that_stream(ops, device, side):
    result = ops.ones(torch.empty(1, device=device))
    segments = [s for s in torch.cuda.memory_snapshot() if s["device"] == device.index]
    (segment,) = (s for s in segments if 0 <= result.data_ptr() - s["address"] < s["total_size"])
    assert (result.device, segment["stream"]) == (device, side.cuda_stream)


def test_a_typed_kernel_checks_the_devices(ops, device):
    x = torch.empty(1, device=device)
    ops.only_on_gpu_(x, y := torch.empty_like(x), 1)
    assert y._version == 1
    with pytest.raises((ValueError, RuntimeError), match=f"y is on cpu:0, but x is on {device}"):
        ops.only_on_gpu_(x, torch.empty(1), 1)
