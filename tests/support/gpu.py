"""What the CUDA tests share. It needs only copies and memsets, so the stand-in can run it."""

import ctypes

import pytest
import torch

from tools import standin
from torch_dlpack_ext.conformance import _raw
from torch_dlpack_ext.conformance._raw import DLTensor, Table

GPU = _raw.ROCM if torch.version.hip else _raw.CUDA
DEVICES = [torch.device("cuda", index) for index in range(min(torch.cuda.device_count(), 2))]
needs_kernels = pytest.mark.skipif(standin.is_active(), reason="the stand-in runs no kernel")
needs_nvidia = pytest.mark.skipif(GPU != _raw.CUDA, reason="calls NVIDIA's runtime")
STALE, FRESH = [0] * 8, [7] * 8


def runtime_function(name):
    """The address of a function of the CUDA runtime that torch has loaded."""
    return ctypes.cast(getattr(ctypes.CDLL(None), name), ctypes.c_void_p).value


def runtime(name, *arguments):
    assert getattr(ctypes.CDLL(None), name)(*arguments) == 0, name


def raw_memory(device, size=64, managed=False):
    """Memory that torch knows nothing about, made without starting torch's CUDA."""
    address = ctypes.c_void_p()
    runtime("cudaSetDevice", device.index)
    name, flags = ("cudaMallocManaged", [1]) if managed else ("cudaMalloc", [])
    runtime(name, ctypes.byref(address), ctypes.c_size_t(size), *flags)
    runtime("cudaSetDevice", 0)
    return address.value


def allocate(device, *shape, **fields):
    table = Table.of(torch.Tensor)
    prototype = DLTensor.make(shape, device=(GPU, device.index), **fields)
    return table.import_(table.allocate(prototype).value).value


def upload(host, device):
    """The same view of a copy of the whole storage."""
    storage = torch.empty(0, dtype=torch.uint8).set_(host.untyped_storage()).to(device)
    return storage.view(host.dtype).as_strided(host.shape, host.stride(), host.storage_offset())


def download(tensor):
    whole = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    return (
        whole.cpu()
        .view(tensor.dtype)
        .as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    )


def being_written(stream):
    """A tensor that holds STALE until `stream` has run, and FRESH after."""
    tensor, fresh = (torch.tensor(values).to(stream.device) for values in (STALE, FRESH))
    tensor.fresh = fresh
    torch.cuda.synchronize(stream.device)
    with torch.cuda.stream(stream):
        if not standin.is_active():  # which never runs work that nobody waits for
            torch.cuda._sleep(10**9)
        tensor.copy_(fresh)
    return tensor


class Producer:
    """An array of a framework that has no table, and that is writing it on a stream of its own."""

    def __init__(self, device, waits=True):
        self.stream, self.waits = torch.cuda.Stream(device), waits
        self.tensor = being_written(self.stream)

    def __dlpack_device__(self):
        return GPU, self.tensor.device.index

    def __dlpack__(self, stream=None, **_):
        if self.waits and stream != -1:
            device = self.tensor.device
            is_default = stream in (None, 0, 1)
            consumer = (
                torch.cuda.default_stream(device)
                if is_default
                else torch.cuda.ExternalStream(stream, device)
            )
            consumer.wait_stream(self.stream)
        return torch._C._to_dlpack(self.tensor)
