"""Real CUDA or ROCm. Skipped without a GPU."""

import ctypes
import sys

import pytest
import torch

import torch_dlpack_ext
from support import DTYPES, bytes_of, echo, numbered, run, same_storage
from torch_dlpack_ext.conformance import _raw, check
from torch_dlpack_ext.conformance._raw import DLTensor, Foreign

GPUS = torch.cuda.device_count()
GPU = _raw.ROCM if torch.version.hip else _raw.CUDA
pytestmark = [pytest.mark.contract, pytest.mark.skipif(GPUS == 0, reason="needs a GPU")]
needs_nvidia = pytest.mark.skipif(GPU != _raw.CUDA, reason="uses NVIDIA's driver")


def allocate(table, *shape, index=0):
    return table.import_(table.allocate(DLTensor.make(shape, device=(GPU, index))).value).value


def driver_memory(managed):
    """Memory that torch knows nothing about, made without starting torch's CUDA."""
    driver, context, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
    assert driver.cuInit(0) == driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert driver.cuCtxSetCurrent(context) == 0
    size = ctypes.c_size_t(64)
    if managed:
        assert driver.cuMemAllocManaged(ctypes.byref(address), size, 1) == 0
    else:
        assert driver.cuMemAlloc_v2(ctypes.byref(address), size) == 0
    return address.value


def test_round_trip_of_every_dtype(slot):
    for dtype in DTYPES:
        host = numbered(dtype, 4, 6)
        tensor = host.view(torch.uint8).cuda().view(dtype)[1:, ::2]
        out = slot(tensor).value
        assert (out.device, out.data, out.strides) == ((GPU, 0), tensor.data_ptr(), (6, 2))
        assert same_storage(echo(tensor), tensor)
        assert bytes_of(echo(tensor)) == bytes_of(host[1:, ::2])


def test_side_stream(table):
    assert table.stream(GPU).value == torch.cuda.current_stream().cuda_stream
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        assert table.stream(GPU).value == side.cuda_stream != 0
        address = allocate(table, 100).data_ptr()
    (segment,) = [s for s in torch.cuda.memory_snapshot() if s["address"] == address]
    assert segment["stream"] == side.cuda_stream


def test_graph_capture(table):
    source, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        assert table.stream(GPU).value == torch.cuda.current_stream().cuda_stream != 0
        result = torch.add(echo(source), 1, out=allocate(table, 8))
    source.fill_(4)
    graph.replay()
    assert result.tolist() == [5] * 8


def test_allocator_statistics_and_record_stream(table):
    torch.cuda.init()
    before = torch.cuda.memory_allocated()
    tensor = allocate(table, 1024)
    assert torch.cuda.memory_allocated() == before + 4096
    side, address = torch.cuda.Stream(), tensor.data_ptr()
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**9)
    tensor.record_stream(side)
    del tensor
    assert torch.cuda.memory_allocated() == before
    assert allocate(table, 1024).data_ptr() != address


def test_out_of_memory(table):
    outcome = table.allocate(DLTensor.make((2**40,), device=(GPU, 0)))
    assert [kind for kind, _ in outcome.error] == ["MemoryError"]


@pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")
def test_second_device(table):
    assert allocate(table, 4, index=1).device == torch.device("cuda", 1)
    assert torch.cuda.current_device() == 0


def test_pinned_memory(slot, table):
    assert slot(torch.ones(4).pin_memory()).value.device == (_raw.CPU, 0)
    host = _raw.ROCM_HOST if torch.version.hip else _raw.CUDA_HOST
    assert table.import_(
        table.allocate(DLTensor.make((4,), device=(host, 0))).value
    ).value.is_pinned()


@needs_nvidia
@pytest.mark.parametrize("device_type", [_raw.CUDA, _raw.CUDA_MANAGED])
def test_import_before_cuda_is_initialised(table, device_type):
    foreign = Foreign(device=(device_type, 0), data=driver_memory(device_type != _raw.CUDA))
    assert not torch.cuda.is_initialized()
    tensor = table.import_(foreign.managed).value
    assert tensor.is_cuda
    assert (tensor.fill_(2) + 1).sum().item() == 18


def test_allocation_before_cuda_is_initialised(table):
    assert not torch.cuda.is_initialized()
    assert allocate(table, 4).fill_(1).sum().item() == 4


class OnSideStream:
    """A producer whose values are still being written."""

    def __init__(self):
        self.stream, self.tensor = torch.cuda.Stream(), torch.zeros(8, device="cuda")
        torch.cuda.synchronize()
        with torch.cuda.stream(self.stream):
            torch.cuda._sleep(10**8)
            self.tensor.fill_(3)

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()

    def __dlpack__(self, stream=None):
        with torch.cuda.stream(self.stream):
            return self.tensor.__dlpack__(stream=stream)


@pytest.mark.parametrize("protocol", [False, True])
def test_from_dlpack_waits_for_the_producer(protocol):
    torch_dlpack_ext.install(protocol=protocol)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch_dlpack_ext.from_dlpack(OnSideStream()).tolist() == [3] * 8


def test_from_dlpack_moves_and_reverses():
    source = torch.arange(6.0, device="cuda")
    assert torch_dlpack_ext.from_dlpack(source, device="cpu").tolist() == source.tolist()
    moved = torch_dlpack_ext.from_dlpack(source.cpu().numpy()[::-1], device="cuda")
    assert (moved.device, moved.tolist()) == (source.device, source.flip(0).tolist())


def test_status_command_and_checker():
    assert "same as torch's" in run(sys.executable, "-m", "torch_dlpack_ext").stdout
    assert (report := check("torch", time_limit=30)), str(report)
