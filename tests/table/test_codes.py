"""The codes that came with DLPack 1.4, and the one that two of torch's backends share."""

import ctypes

import pytest
import torch

from support import FORCE_ATEN, NATIVE, assert_refused, needs_torch, same_memory
from tools import cxx
from torch_dlpack_ext import from_dlpack, to_dlpack
from torch_dlpack_ext.conformance._raw import EXT_DEV, DLTensor, Foreign

pytestmark = pytest.mark.contract
BCOMPLEX32 = (18, 32, 1)
TPU_HOST = 20


def version_of(managed):
    return managed.major, managed.minor


def capsule_version(capsule):
    get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = get(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
    return tuple((ctypes.c_uint32 * 2).from_address(address))


@pytest.mark.skipif(not hasattr(torch, "bcomplex32") or FORCE_ATEN, reason="no torch.bcomplex32")
def test_bcomplex32_goes_out_as_the_version_that_has_it(table):
    tensor = torch.zeros(2, dtype=torch.int32).view(torch.bcomplex32)
    assert version_of(table.export(tensor).value) == (1, 4)
    assert version_of(table.allocate(DLTensor.make((2,), dtype=BCOMPLEX32)).value) == (1, 4)
    for options in ({}, {"read_only": True}):
        assert capsule_version(to_dlpack(tensor, **options)) == (1, 4)
    assert from_dlpack(to_dlpack(tensor)).dtype == torch.bcomplex32
    assert version_of(table.export(tensor.view(torch.int32)).value) == (1, 3)


def test_memory_pinned_for_a_tpu_is_host_memory(table):
    foreign = Foreign(device=(TPU_HOST, 3))
    tensor = table.import_(foreign.managed).value
    assert (tensor.device.type, tensor.data_ptr()) == ("cpu", foreign.managed.tensor.start)
    assert table.stream(TPU_HOST, 3).value == 0
    ((kind, message),) = table.allocate(DLTensor.make((2,), device=(TPU_HOST, 0))).error
    assert kind == "ValueError" and "no allocator for tpu_host" in message


def toy_backend(*flags):
    library = cxx.shared(NATIVE / "toy_backend.cpp", [*cxx.torch_flags(), *flags])
    native = ctypes.CDLL(str(library))
    native.register_backend()
    return native


@pytest.fixture
def mtia(monkeypatch):
    """The toy backend under MTIA's name, which no public build of torch has a backend for."""
    monkeypatch.setattr(torch.mtia, "_lazy_init", lambda: None)
    return toy_backend("-DTOY_DEVICE=MTIA")


@needs_torch("2.13")
def test_mtia_in_every_slot(table, mtia):
    tensor = table.import_(table.allocate(DLTensor.make((4, 6), device=(EXT_DEV, 1))).value).value
    assert (tensor.device, mtia.live_allocations(1)) == (torch.device("mtia", 1), 1)
    view = tensor.as_strided((1, 3), (6, 2), 6)
    for out in (table.borrow(view).value, table.export(view).value.tensor):
        assert (out.device, out.data, out.strides) == ((EXT_DEV, 1), view.data_ptr(), (6, 2))
    assert same_memory(table.import_(table.export(tensor).value).value, tensor)
    mtia.set_stream(1, 5)
    assert table.stream(EXT_DEV, 1).value == mtia.stream_handle(1)


@needs_torch("2.13")
@pytest.mark.parametrize("strides", [None, (1, 2)])
def test_foreign_mtia_memory(table, mtia, strides):
    foreign = Foreign((2, 3), strides, device=(EXT_DEV, 1), byte_offset=8)
    tensor = table.import_(foreign.managed).value
    assert (tensor.device, tensor.stride()) == (torch.device("mtia", 1), strides or (3, 1))
    assert (tensor.data_ptr(), foreign.deleted) == (foreign.managed.tensor.start, 0)
    del tensor
    assert foreign.deleted == 1


@needs_torch("2.13")
def test_mtia_is_refused_where_the_code_names_another_backends_devices(table, mtia):
    tensor = table.import_(table.allocate(DLTensor.make((2,), device=(EXT_DEV, 0))).value).value
    toy_backend()
    assert_refused(table.export(tensor), "stands for another backend")
