"""Who waits for whom. Each test runs again without the wait, and must then see stale values."""

import pytest
import torch

import torch_dlpack_ext
from support import NATIVE, needs_torch, probe_kernels, stock_method
from support.gpu import FRESH, STALE, Producer, being_written, needs_nvidia
from tools import cxx, standin
from torch_dlpack_ext import from_dlpack

with_control = pytest.mark.parametrize(
    ("waits", "expected"), [(True, FRESH), (False, STALE)], ids=["ordered", "control"]
)


@pytest.fixture
def kit():
    return cxx.module(NATIVE / "kit_streams.cpp")


@needs_nvidia
@with_control
def test_tvm_ffi_takes_and_returns_tensors_on_a_side_stream(device, side, waits, expected):
    kernels = probe_kernels()
    result = torch.empty(8, dtype=torch.int64, device=device)
    source = being_written(side)
    assert kernels.stream_of(source) == side.cuda_stream != 0
    if waits:
        result = kernels.device_copy(source)
    else:
        kernels.copy_on(result, source, 0)
        torch.cuda.default_stream(device).synchronize()
    assert (type(result), result.device, result.tolist()) == (torch.Tensor, device, expected)


@with_control
@pytest.mark.parametrize("options", [{}, {"copy": True}, {"device": "cpu"}], ids=str)
@pytest.mark.parametrize("on_side_stream", [True, False])
def test_from_dlpack_waits_for_the_producer(device, on_side_stream, options, waits, expected):
    with torch.cuda.stream(torch.cuda.Stream(device) if on_side_stream else None):
        torch.empty(1, device=device)  # a real allocation could outlast the producer's work
        assert from_dlpack(Producer(device, waits), **options).tolist() == expected


@with_control
def test_a_copy_is_done_before_the_producer_reuses_its_memory(device, side, waits, expected):
    producer = Producer(device)
    producer.stream.synchronize()
    stale = torch.tensor(STALE).to(device)
    _busy = being_written(side)
    copy = from_dlpack(producer, copy=True) if waits else from_dlpack(producer).clone()
    with torch.cuda.stream(producer.stream):
        producer.tensor.copy_(stale)
    producer.stream.synchronize()
    assert copy.tolist() == expected


@with_control
@pytest.mark.parametrize("protocol", [True, False], ids=["native", "stock"])
@pytest.mark.parametrize("consumer", ["default", "other"])
def test_dlpack_makes_the_consumer_wait(device, side, protocol, consumer, waits, expected):
    torch_dlpack_ext.install(protocol=protocol)
    stream = torch.cuda.Stream(device) if consumer == "other" else torch.cuda.default_stream(device)
    number = stream.cuda_stream or (0 if torch.version.hip else 1)
    source = being_written(side)
    capsule = source.__dlpack__(stream=number if waits else -1)
    with torch.cuda.stream(stream):
        assert torch.from_dlpack(capsule).tolist() == expected


@needs_torch("2.9")
@with_control
def test_the_consumer_waits_for_a_copy(device, side, waits, expected):
    """The control is torch's own method, which orders the stream only before its copy."""
    stream, source = torch.cuda.Stream(device), torch.tensor(FRESH).to(device)
    torch.tensor(STALE).to(device)  # the copy gets this memory
    torch.cuda.synchronize(device)
    if not (waits or standin.is_active()):
        pytest.skip("only the stand-in never runs a copy that nobody waits for")
    method = torch.Tensor.__dlpack__ if waits else stock_method("__dlpack__")
    capsule = method(source, stream=stream.cuda_stream, copy=True)
    with torch.cuda.stream(stream):
        assert torch.from_dlpack(capsule).tolist() == expected


@with_control
def test_the_kit_takes_a_tensor_for_another_stream(kit, device, side, waits, expected):
    stream, source = torch.cuda.Stream(device), being_written(side)
    capsule = kit.take(source, stream.cuda_stream if waits else None)
    with torch.cuda.stream(stream):
        assert from_dlpack(capsule).tolist() == expected


@with_control
def test_a_call_borrows_a_foreign_array_on_the_callers_stream(kit, device, side, waits, expected):
    own, producer = torch.empty(1, device=device), Producer(device, waits)
    assert kit.stream_of_call(producer, own) == side.cuda_stream
    assert producer.tensor.tolist() == expected


@with_control
def test_a_call_uses_the_stream_that_a_framework_names(kit, device, side, waits, expected):
    """As CuPy's arrays do, which have no table."""
    caller, other = Producer(device, waits=False), Producer(device, waits)
    caller.__cuda_array_interface__ = {"version": 3, "stream": side.cuda_stream}
    assert kit.stream_of_call(caller, other) == side.cuda_stream
    assert other.tensor.tolist() == expected


def test_a_call_finds_the_stream_of_a_torch_without_a_table(kit, device, side):
    torch.Tensor.__dlpack_c_exchange_api__ = None
    tensor = torch.empty(1, device=device)
    assert kit.stream_of_call(tensor, tensor) == side.cuda_stream


def test_a_call_refuses_to_guess_a_stream(kit, device):
    with pytest.raises(BufferError, match="Producer does not tell its stream"):
        kit.stream_of_call(Producer(device), Producer(device))


def test_a_call_allocates_on_the_tensors_device(kit, device):
    result = kit.empty_like(torch.empty(3, 2, device=device))
    assert (type(result), result.device, result.shape) == (torch.Tensor, device, (3, 2))
