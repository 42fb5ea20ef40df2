"""Typed kernels on CUDA tensors."""

import pytest
import torch

from support import typed_kernels
from support.gpu import FRESH, being_written, needs_nvidia, runtime_function
from torch_dlpack_ext import custom_op


def test_a_kernel_gets_its_tensors_device_and_stream(device, side):
    tensor = torch.empty(1, device=device)
    with torch.cuda.device(0):
        assert typed_kernels().place(tensor, tensor) == (2, device.index, side.cuda_stream)


def test_devices_that_do_not_fit(device):
    tensor = torch.empty(1, device=device)
    with pytest.raises(ValueError, match=f"y is on cpu:0, but x is on {device}"):
        typed_kernels().place(tensor, torch.empty(1))
    with pytest.raises(ValueError, match=f"y is on {device}, where this kernel does not run"):
        typed_kernels().fill_(tensor)


@needs_nvidia
@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: custom_op("typed::copy", f)])
def test_an_output_is_on_the_inputs_device_and_stream(device, side, wrap):
    copy = wrap(typed_kernels().copy_anywhere)
    result = copy(being_written(side).view(torch.float), runtime_function("cudaMemcpyAsync"))
    assert (result.device, result.view(torch.long).tolist()) == (device, FRESH)
    segments = [s for s in torch.cuda.memory_snapshot() if s["device"] == device.index]
    (segment,) = (s for s in segments if 0 <= result.data_ptr() - s["address"] < s["total_size"])
    assert segment["stream"] == side.cuda_stream
