"""A device that is not the CPU, without a GPU: a small backend whose memory is host memory.

As PrivateUse1 it drives the ATen path. Posing as CUDA, it drives our own logic on the tuned GPU
path, which says nothing about real CUDA: test_cuda.py is for that.
"""

import ctypes
import importlib.machinery
import shutil
import types

import pytest
import torch

from _torch_dlpack_ext import library, store
from support import NATIVE, assert_refused, same_storage
from tools import cxx
from torch_dlpack_ext.conformance import _raw
from torch_dlpack_ext.conformance._raw import DLTensor, Foreign, Table

pytestmark = pytest.mark.contract
STREAM_BASE = 0x1000


@pytest.fixture(params=["toy", "cuda"])
def backend(request, tmp_path):
    as_cuda = request.param == "cuda"
    if as_cuda and (torch.version.cuda or torch.version.hip):
        pytest.skip("this torch has the real backend")
    if not as_cuda and torch.__version__ < "2.6":
        pytest.skip("ATen's converter has PrivateUse1 from torch 2.6 on")
    native = ctypes.CDLL(str(cxx.shared(NATIVE / "toy_backend.cpp", cxx.torch_flags())))
    native.register_backend(as_cuda)
    started = []
    module = types.SimpleNamespace(
        _lazy_init=lambda: started.append(True),
        is_available=lambda: False,
        current_stream=lambda index: types.SimpleNamespace(
            **{f"{request.param}_stream": native.stream_handle(index)}
        ),
    )
    ours = library.obtain()
    if as_cuda:
        vars(torch.cuda).update(vars(module))
        # The library reads the backend once, as it loads.
        torch.version.cuda = "0.0"
        copy = tmp_path / f"copy{importlib.machinery.EXTENSION_SUFFIXES[-1]}"
        ours = store.load_unchecked(shutil.copy(ours.__file__, copy))
    else:
        torch.utils.rename_privateuse1_backend("toy")
        torch._register_device_module("toy", module)
    return types.SimpleNamespace(
        name=request.param,
        code=_raw.CUDA if as_cuda else _raw.EXT_DEV,
        native=native,
        module=module,
        started=started,
        ours=ours,
        table=Table.from_address(ours.table_address),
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
    assert same_storage(table.import_(exported).value, tensor)
    del tensor, view
    assert backend.native.live_allocations(1) == 0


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


def test_managed_memory_is_a_cuda_tensor(backend):
    outcome = backend.table.import_(Foreign(device=(_raw.CUDA_MANAGED, 1)).managed)
    if backend.name == "cuda":
        assert outcome.value.device == torch.device("cuda", 1)
    else:
        assert_refused(outcome, "no device cuda_managed:1")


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


def test_from_dlpack_passes_torchs_stream_to_the_producer(backend):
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
    assert seen == ([1, STREAM_BASE + 5] if backend.name == "cuda" else [None, None])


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
    # On CUDA the first two need no waiting.
    assert calls == [(device, 0, stream) for stream in streams[2 * (backend.name == "cuda") :]]
