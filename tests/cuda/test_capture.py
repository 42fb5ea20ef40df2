"""The slots while a CUDA graph is being captured."""

import pytest
import torch

import torch_dlpack_ext
from support import echo, probe_kernels
from support.gpu import GPU, Producer, allocate, needs_nvidia


def capturing(graph, stream):
    return torch.cuda.graph(graph, stream=stream)


def pool_of(tensor):
    for segment in torch.cuda.memory_snapshot():
        if 0 <= tensor.data_ptr() - segment["address"] < segment["total_size"]:
            return tuple(segment["segment_pool_id"])


def test_no_slot_synchronises_and_an_allocation_is_in_the_graphs_pool(table, device, side):
    torch_dlpack_ext.install(protocol=True)
    source, graph = torch.ones(8).to(device), torch.cuda.CUDAGraph()
    with capturing(graph, side):
        assert table.stream(GPU, device.index).value == side.cuda_stream
        assert table.borrow(source).value.data == source.data_ptr()
        table.export(source).value.delete()
        copy = torch_dlpack_ext.from_dlpack(torch.from_dlpack(echo(source)), copy=True)
        result = allocate(device, 8).copy_(copy)
    assert pool_of(result) == pool_of(copy) == graph.pool() != pool_of(allocate(device, 8))
    for value in (4.0, 5.0):
        source.copy_(torch.full((8,), value))
        graph.replay()
        assert result.tolist() == [value] * 8


def test_a_wait_would_have_spoilt_the_capture(device, side):
    """The control: a copy of a foreign array is the one thing that waits."""
    producer = Producer(device, waits=False)
    with pytest.raises(Exception, match="captur"), capturing(torch.cuda.CUDAGraph(), side):
        torch_dlpack_ext.from_dlpack(producer, copy=True)


@needs_nvidia
def test_a_tvm_ffi_kernel_is_captured(device, side):
    source, graph, kernels = torch.ones(8).to(device), torch.cuda.CUDAGraph(), probe_kernels()
    with capturing(graph, side):
        result = kernels.device_copy(source)
    source.copy_(torch.full((8,), 3.0))
    graph.replay()
    assert (result.tolist(), pool_of(result)) == ([3] * 8, graph.pool())
