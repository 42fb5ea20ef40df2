"""The table's slots on CUDA tensors."""

import ctypes
import threading

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from support import (
    DTYPES,
    assert_refused,
    bytes_of,
    capsule_of,
    echo,
    numbered,
    probe_kernels,
    same_memory,
)
from support.gpu import (
    FRESH,
    GPU,
    STALE,
    allocate,
    being_written,
    download,
    needs_kernels,
    needs_nvidia,
    raw_memory,
    runtime,
    upload,
)
from support.special import CONTEXTS
from tools import standin
from torch_dlpack_ext import from_dlpack, to_dlpack
from torch_dlpack_ext.conformance import _raw
from torch_dlpack_ext.conformance._raw import DLTensor, Foreign

pytestmark = pytest.mark.contract
VIEWS = (lambda t: t, lambda t: t[1:, ::2], lambda t: t.t(), lambda t: t[:1], lambda t: t[2, 3])


def test_export_and_round_trip_of_every_dtype(slot, device):
    for dtype, code in DTYPES.items():
        for view in VIEWS:
            host = view(numbered(dtype, 4, 6))
            tensor = upload(host, device)
            out = slot(tensor).value
            assert (out.device, out.dtype) == ((GPU, device.index), code)
            assert (out.data, out.byte_offset, out.strides) == (tensor.data_ptr(), 0, host.stride())
            assert same_memory(echo(tensor), tensor)
            assert bytes_of(download(echo(tensor))) == bytes_of(host)


def test_no_elements(slot, device):
    tensor = torch.empty(4, device=device)[2:2]
    assert (slot(tensor).value.data, slot(tensor).value.device) == (None, (GPU, device.index))
    assert (echo(tensor).shape, echo(tensor).device) == ((0,), device)
    assert allocate(device, 0, 3).device == device


def test_refusals(slot, device):
    tensor = torch.empty(4, dtype=torch.complex64, device=device)
    assert_refused(slot(tensor.conj()), "resolve_conj()")
    assert_refused(slot(tensor.conj().imag), "resolve_neg()")
    tensor.untyped_storage().resize_(0)
    assert_refused(slot(tensor), "has 0 bytes")


@pytest.mark.parametrize("withdrawn", ["tensor", "storage"])
def test_a_stale_graph_output_keeps_torchs_error_and_remedy(slot, device, withdrawn):
    tensor, message = (
        torch.empty(2, device=device),
        "overwritten by a later run.\nTo prevent that, clone it.",
    )
    if not hasattr(torch._C, "_set_storage_data_ptr_access_error_msg"):
        pytest.skip("this torch cannot withdraw a storage")
    if withdrawn == "tensor":
        torch._C._set_storage_access_error_msg(tensor, message)
    else:
        torch._C._set_storage_data_ptr_access_error_msg(tensor.untyped_storage()._cdata, message)
    with pytest.raises(RuntimeError) as caught:
        from_dlpack(tensor)
    for error in (slot(tensor).error, caught.value):
        assert isinstance(error, BufferError) and isinstance(error, RuntimeError)
        assert message.replace("\n", " ") in str(error)


def test_copy_on_write_is_materialised_first(slot, device):
    sibling = torch.arange(4).to(device)
    lazy = torch._lazy_clone(sibling)
    assert slot(lazy).value.data == lazy.data_ptr() != sibling.data_ptr()
    torch.cuda.synchronize(device)
    assert lazy.tolist() == [0, 1, 2, 3]


def test_an_export_holds_the_memory_until_any_thread_deletes_it(table, device):
    tensor = torch.arange(1024).to(device)
    before, managed = torch.cuda.memory_allocated(device), table.export(tensor).value
    del tensor
    assert torch.cuda.memory_allocated(device) == before
    thread = threading.Thread(target=managed.delete, kwargs={"with_gil": False})
    thread.start()
    thread.join()
    assert torch.cuda.memory_allocated(device) == before - 8192


def test_an_export_leaves_torchs_deleter_which_graph_trees_test(device):
    tensor = torch.empty(4, device=device)
    _kept = to_dlpack(tensor), probe_kernels().allocate_like(tensor)
    for each in (tensor, _kept[1]):
        assert torch._C._has_Standard_Deleter(each.untyped_storage()._cdata)


@needs_nvidia
def test_read_only_memory_is_shared_by_the_slot_and_copied_at_once_by_from_dlpack(table, device):
    stream = torch.cuda.Stream(device)
    original = being_written(stream)
    place = {"device": (GPU, device.index), "data": original.data_ptr()}
    foreign = Foreign((8,), dtype=(0, 64, 1), flags=_raw.READ_ONLY, **place)
    assert table.import_(foreign.managed).value.data_ptr() == original.data_ptr()
    with torch.cuda.stream(stream), torch.cuda.device(0):
        tensor = from_dlpack(capsule_of(foreign))
    assert (foreign.deleted, tensor.device) == (2, device)
    with torch.cuda.stream(torch.cuda.Stream(device)):
        assert tensor.data_ptr() != original.data_ptr()
    assert tensor.tolist() == FRESH
    tensor.copy_(torch.tensor(STALE))
    assert original.tolist() == FRESH


def test_pinned_memory_is_kept_when_its_storage_moves(table, device):
    source = torch.empty(64, dtype=torch.uint8, pin_memory=True).fill_(7)
    managed = table.export(source).value
    assert source.is_pinned() and source.to(device, non_blocking=True).tolist() == [7] * 64
    source.untyped_storage().resize_(0)
    _reusers = [torch.zeros(64, dtype=torch.uint8).pin_memory() for _ in range(4)]
    assert managed.tensor.read() == bytes([7] * 64)


def test_a_gradient_on_the_engines_own_thread_is_held(device):
    class Copy(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())

        @staticmethod
        def backward(_, gradient):
            result = gradient.clone()
            kept.append((echo(result), threading.get_ident()))
            return result

    kept, leaf = [], torch.ones(4).to(device).requires_grad_()
    Copy.apply(leaf).backward(torch.ones(4).to(device))
    ((gradient, thread),) = kept
    assert thread != threading.get_ident()
    assert leaf.grad.data_ptr() != gradient.data_ptr()


@needs_nvidia
@pytest.mark.parametrize("device_type", [_raw.CUDA, _raw.CUDA_MANAGED])
def test_import_before_cuda_is_initialised(table, device, device_type):
    address = raw_memory(device, managed=device_type != _raw.CUDA)
    foreign = Foreign(device=(device_type, device.index), data=address, byte_offset=8)
    assert not torch.cuda.is_initialized()
    tensor = table.import_(foreign.managed).value
    assert (tensor.device, tensor.data_ptr()) == (device, address + 8)
    assert tensor.copy_(torch.ones(2, 3)).clone().tolist() == [[1] * 3] * 2
    if device_type == _raw.CUDA_MANAGED:
        assert ctypes.c_float.from_address(address + 8).value == 1
    del tensor
    assert foreign.deleted == 1


@needs_nvidia
@pytest.mark.parametrize(("dtype", "offset"), [((2, 16, 1), 1), ((2, 32, 1), 2), ((5, 64, 1), 4)])
def test_an_element_off_its_size_is_refused(table, device, dtype, offset):
    foreign = Foreign(dtype=dtype, device=(GPU, device.index), data=raw_memory(device) + offset)
    assert_refused(table.import_(foreign.managed), "not aligned")
    assert foreign.deleted == 0


def test_a_device_beyond_the_last_is_refused(table, device):
    assert table.stream(GPU, device.index).code == 0
    for index in (torch.cuda.device_count(), -1, 256):
        assert_refused(table.stream(GPU, index), "torch has no device")
        assert_refused(table.import_(Foreign(device=(GPU, index)).managed), "torch has no device")


def test_allocation_before_cuda_is_initialised(device):
    assert not torch.cuda.is_initialized()
    assert allocate(device, 4).copy_(torch.ones(4)).tolist() == [1] * 4
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("context", CONTEXTS)
def test_real_memory_whatever_mode_is_active(device, context):
    torch.cuda.init()
    tensor = CONTEXTS[context](lambda: allocate(device, 4))
    assert (type(tensor), tensor.device) == (torch.Tensor, device)
    assert torch.cuda.memory_allocated(device) == 512


def test_an_allocation_belongs_to_the_current_stream(device, side):
    address = allocate(device, 100).data_ptr()
    (segment,) = [s for s in torch.cuda.memory_snapshot() if s["address"] == address]
    assert (segment["stream"], segment["device"]) == (side.cuda_stream, device.index)


def from_a_kernel(device, count):
    """As tvm-ffi hands an allocation back, in a struct of its own."""
    return probe_kernels().allocate_like(torch.empty(1, device=device).expand(count))


@pytest.mark.parametrize("make", [allocate, from_a_kernel])
@pytest.mark.parametrize("recorded", [True, False])
def test_record_stream_delays_reuse(device, make, recorded):
    _crowd = [make(device, 1) for _ in range(5000)]
    tensor, other = make(device, 1 << 19), torch.cuda.Stream(device)
    address = tensor.data_ptr()
    with torch.cuda.stream(other):
        if not standin.is_active():
            torch.cuda._sleep(10**9)
        tensor[:512].copy_(tensor[512:1024])
    if recorded:
        tensor.record_stream(other)
    del tensor
    assert torch.cuda.memory_allocated(device) == 5000 * 512
    assert (make(device, 1 << 19).data_ptr() != address) == recorded


def test_a_lazy_clone_of_lent_memory_is_refused_as_on_stock_torch(device):
    result = probe_kernels().pooled(torch.empty(4, device=device))
    with pytest.raises(RuntimeError):
        result._lazy_clone()
    assert result.copy_(torch.ones(4)).tolist() == [1] * 4


def has_torchs_deleter(tensor):
    return torch._C._has_Standard_Deleter(tensor.untyped_storage()._cdata)


def test_only_the_first_live_import_of_an_allocation_has_its_memory(device):
    like = torch.empty(4, device=device)
    first = probe_kernels().pooled(like).copy_(torch.ones(4))
    address, second = first.data_ptr(), echo(first)
    assert (has_torchs_deleter(first), has_torchs_deleter(second)) == (True, False)
    assert probe_kernels().pooled(like).data_ptr() != address
    watched = StorageWeakRef(first.untyped_storage())
    del first, second
    assert watched.expired() and torch.cuda.memory_allocated(device) == 3 * 512
    again = probe_kernels().pooled(like)
    assert (again.data_ptr(), again.tolist(), has_torchs_deleter(again)) == (address, [1] * 4, True)


def test_an_import_that_outlives_the_allocation_frees_the_memory(table, device):
    managed = table.allocate(DLTensor.make((4,), device=(GPU, device.index))).value
    unowned = Foreign((4,), device=(GPU, device.index), data=managed.tensor.data)
    tensor = table.import_(unowned.managed).value
    managed.delete()
    assert torch.cuda.memory_allocated(device) == 512
    del tensor
    assert (torch.cuda.memory_allocated(device), unowned.deleted) == (0, 1)


def test_memory_that_graph_trees_have_freed_is_not_freed_again(device):
    first = from_a_kernel(device, 4096)
    address = first.data_ptr()
    torch._C._free_And_Remove_DeleterFn(first.untyped_storage()._cdata)
    second = from_a_kernel(device, 4096)
    assert second.data_ptr() == address
    del first
    assert has_torchs_deleter(second) and torch.cuda.memory_allocated(device) == 4 * 4096
    del second
    assert torch.cuda.memory_allocated(device) == 0


def test_an_allocation_can_grow(device):
    tensor = allocate(device, 2).copy_(torch.ones(2))
    assert tensor.resize_(4096)[:2].tolist() == [1, 1]


@needs_kernels
def test_deterministic_mode_fills(device):
    torch.use_deterministic_algorithms(True)
    assert allocate(device, 4).isnan().all()


def test_out_of_memory(table, device):
    outcome = table.allocate(DLTensor.make((2**40,), device=(GPU, device.index)))
    ((kind, message),) = outcome.error
    assert (kind, "CUDA out of memory" in message) == ("MemoryError", GPU == _raw.CUDA)


def test_pinned_memory(slot, table, device):
    assert slot(torch.ones(4).pin_memory()).value.device == (_raw.CPU, 0)
    host = _raw.ROCM_HOST if torch.version.hip else _raw.CUDA_HOST
    managed = table.allocate(DLTensor.make((4,), device=(host, 0))).value
    assert table.import_(managed).value.is_pinned()


def test_every_kind_of_stream(table, device):
    streams = [torch.cuda.Stream(device, priority) for priority in (0, -1) for _ in range(40)]
    streams.append(torch.cuda.default_stream(device))
    if GPU == _raw.CUDA:
        handle = ctypes.c_void_p()
        with torch.cuda.device(device):
            runtime("cudaStreamCreateWithFlags", ctypes.byref(handle), 1)
        streams.append(torch.cuda.ExternalStream(handle.value, device))
    for stream in streams * 2:
        with torch.cuda.stream(stream):
            for index in range(torch.cuda.device_count()):
                expected = torch.cuda.current_stream(index).cuda_stream
                assert table.stream(GPU, index).value == expected
            assert table.stream(GPU, device.index).value == stream.cuda_stream


def test_threads_each_have_their_stream_and_share_the_allocator(table, device):
    def work(number):
        with torch.cuda.stream(stream := torch.cuda.Stream(device)):
            for _ in range(200):
                tensor = echo(allocate(device, 4).copy_(torch.full((4,), number)))
                seen.add(
                    table.stream(GPU, device.index).value == stream.cuda_stream
                    and tensor.tolist() == [number] * 4
                )
        seen.add(number + 2)

    seen, threads = set(), [threading.Thread(target=work, args=[n]) for n in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert (seen, torch.cuda.memory_allocated(device)) == ({True, 2, 3, 4, 5}, 0)
