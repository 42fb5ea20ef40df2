"""A device that takes the ATen path: a small PrivateUse1 backend whose memory is host memory."""

import ctypes
import types

import pytest
import torch

from _torch_dlpack_ext import library
from support import NATIVE, assert_refused, capsule_of, needs_torch, same_memory
from tools import cxx
from torch_dlpack_ext.conformance import _raw
from torch_dlpack_ext.conformance._raw import DLTensor, Foreign

# ATen's converter has PrivateUse1 from torch 2.6 on.
pytestmark = [pytest.mark.contract, needs_torch("2.6")]
STREAM_BASE = 0x1000


@pytest.fixture
def backend(table):
    native = ctypes.CDLL(str(cxx.shared(NATIVE / "toy_backend.cpp", cxx.torch_flags())))
    native.register_backend()
    started = []
    module = types.SimpleNamespace(
        _lazy_init=lambda: started.append(True),
        is_available=lambda: False,
        current_stream=lambda index: types.SimpleNamespace(toy_stream=native.stream_handle(index)),
    )
    torch.utils.rename_privateuse1_backend("toy")
    torch._register_device_module("toy", module)
    return types.SimpleNamespace(
        name="toy",
        code=_raw.EXT_DEV,
        native=native,
        started=started,
        ours=library.obtain(),
        table=table,
    )


def test_allocate_import_export(backend):
    table = backend.table
    managed = table.allocate(DLTensor.make((4, 6), device=(backend.code, 1))).value
    assert (managed.tensor.device, backend.native.live_allocations(1)) == ((backend.code, 1), 1)
    assert backend.native.current_device() == 0
    tensor = table.import_(managed).value
    assert (tensor.device, backend.started) == (torch.device(backend.name, 1), [True])
    view = tensor.as_strided((1, 3), (6, 2), 6)
    for out in (table.borrow(view).value, (exported := table.export(view).value).tensor):
        assert (out.device, out.data) == ((backend.code, 1), tensor.data_ptr() + 24)
        assert (out.strides, out.byte_offset) == ((6, 2), 0)
    assert same_memory(table.import_(table.export(tensor).value).value, tensor)
    part = table.import_(exported).value
    assert (part.data_ptr(), part.device) == (view.data_ptr(), view.device)
    del tensor, view
    assert backend.native.live_allocations(1) == 1
    del part
    assert backend.native.live_allocations(1) == 0


def test_the_slot_shares_read_only_device_memory(backend):
    foreign = Foreign(device=(backend.code, 1), flags=_raw.READ_ONLY)
    assert backend.table.import_(foreign.managed).value.data_ptr() == foreign.managed.tensor.start


@pytest.mark.parametrize("options", [{"flags": _raw.READ_ONLY}, {}], ids=["read-only", "copy"])
def test_a_source_outlives_its_copy(backend, options):
    foreign = Foreign(device=(backend.code, 1), **options)
    values = foreign.managed.tensor.read()
    copy = backend.ours.from_dlpack(capsule_of(foreign), copy=None if options else True)
    assert (foreign.deleted, backend.native.pending_copies()) == (1, 0)
    written = backend.table.borrow(copy).value
    assert written.start != foreign.managed.tensor.start
    assert (written.device, written.read()) == ((backend.code, 1), values)
    torch.empty(2, 3, device=copy.device).copy_(copy)
    assert backend.native.pending_copies() == 1  # the control: this device does put copies off


@pytest.mark.parametrize("shape", [(2, 3), (0, 3)])
def test_foreign_device_memory(backend, shape):
    foreign = Foreign(shape, device=(backend.code, 1), byte_offset=8)
    tensor = backend.table.import_(foreign.managed).value
    assert (tensor.device, tensor.shape) == (torch.device(backend.name, 1), shape)
    assert (tensor.data_ptr(), foreign.deleted) == (
        foreign.managed.tensor.start * (0 not in shape),
        0,
    )
    del tensor
    assert foreign.deleted == 1


def test_the_same_checks_apply(backend):
    prototype = DLTensor.make((2,), dtype=(5, 64, 1), device=(backend.code, 0))
    tensor = backend.table.import_(backend.table.allocate(prototype).value).value
    torch._C._set_conj(tensor, True)
    assert_refused(backend.table.export(tensor), "resolve_conj")
    foreign = Foreign(device=(backend.code, 2))
    assert_refused(backend.table.import_(foreign.managed), "it sees 2")
    assert foreign.deleted == 0


def test_out_of_memory(backend):
    outcome = backend.table.allocate(DLTensor.make((2**40,), device=(backend.code, 0)))
    assert [kind for kind, _ in outcome.error] == ["MemoryError"]


def test_current_stream_of_each_device(backend):
    assert backend.table.stream(backend.code, 1).value == 0
    backend.native.set_stream(1, 5)
    assert backend.table.stream(backend.code, 1).value == STREAM_BASE + 5
    assert backend.table.stream(backend.code, 0).value == 0


def test_a_stream_without_a_handle_is_an_error(backend):
    backend.native.set_stream(0, -1)
    getattr(torch, backend.name).current_stream = lambda index: object()
    assert_refused(backend.table.stream(backend.code, 0), "no native handle", RuntimeError)


def test_from_dlpack_passes_no_stream_that_the_protocol_has_no_number_for(backend):
    class Producer:
        def __dlpack_device__(self):
            return backend.code, 1

        def __dlpack__(self, **keywords):
            seen.append(keywords.get("stream"))
            prototype = DLTensor.make((2,), device=(backend.code, 1))
            tensor = backend.table.import_(backend.table.allocate(prototype).value).value
            return backend.ours.to_dlpack(tensor)

    seen = []
    assert backend.ours.from_dlpack(Producer()).device == torch.device(backend.name, 1)
    backend.native.set_stream(1, 5)
    backend.ours.from_dlpack(Producer())
    assert seen == [None, None]


def test_native_dlpack_leaves_the_stream_exchange_to_the_original(backend):
    def original(tensor, stream=None):
        calls.append((tensor.device, tensor.numel(), stream))

    calls, device = [], torch.device(backend.name, 0)
    prototype = DLTensor.make((2,), device=(backend.code, 0))
    tensor = backend.table.import_(backend.table.allocate(prototype).value).value
    method = backend.ours.dlpack_method(original, ["stream"])
    backend.native.set_stream(0, 5)
    streams = [-1, STREAM_BASE + 5, None, 1, 77]
    for stream in streams:
        capsule = method(tensor, stream=stream)
        assert _raw.open_capsule(capsule)[0].data == tensor.data_ptr()
    assert calls == [(device, 0, stream) for stream in streams]
