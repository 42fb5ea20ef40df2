"""from_dlpack, to_dlpack, the native methods and the checker on CUDA tensors."""

import sys

import numpy as np
import pytest
import torch

from support import capsule_of, run, same_memory, stock_method
from support.gpu import DEVICES, GPU, needs_kernels, needs_nvidia, raw_memory
from torch_dlpack_ext import from_dlpack, to_dlpack
from torch_dlpack_ext.conformance import check
from torch_dlpack_ext.conformance._raw import Foreign, open_capsule

STOCK = stock_method("__dlpack__")


class Overriding(torch.Tensor):
    def __dlpack__(self, **options):
        return super().__dlpack__(**options)


@pytest.mark.parametrize("dress", [lambda t: t, to_dlpack, lambda t: t.as_subclass(Overriding)])
def test_sharing_on_any_device_whichever_is_current(device, dress):
    source = torch.arange(6.0).to(device).view(2, 3)
    assert same_memory(from_dlpack(dress(source), device=device, copy=False), source)


@pytest.mark.parametrize("target", ["cpu", "cuda", *DEVICES], ids=str)
def test_moves_and_copies(device, target):
    source = torch.arange(6.0).to(device)
    copy = from_dlpack(source, device=target, copy=True)
    assert (copy.device, copy.tolist()) == (torch.empty(0, device=target).device, source.tolist())
    assert copy.data_ptr() != source.data_ptr()


def test_a_reversed_array_moves_to_the_gpu(device):
    moved = from_dlpack(np.arange(3.0)[::-1], device=device)
    assert (moved.device, moved.tolist()) == (device, [2, 1, 0])


@needs_kernels
def test_a_strided_or_negated_tensor_is_copied(device):
    source = torch.tensor([1 + 2j, 3 + 4j]).to(device)
    assert from_dlpack(source.conj().imag, copy=True).tolist() == [-2, -4]
    assert from_dlpack(source.imag, copy=True).tolist() == [2, 4]


def test_a_move_leaves_a_lazy_clone_shared(device):
    lazy = torch._lazy_clone(torch.arange(3))
    assert from_dlpack(lazy, device=device).tolist() == [0, 1, 2]
    assert torch._C._is_cow_tensor(lazy)


def test_a_forbidden_move_is_both_errors(device):
    source = torch.empty(1, device=device)
    for kind in (BufferError, ValueError):
        with pytest.raises(kind, match="copy=None"):
            from_dlpack(source, device="cpu", copy=False)
        with pytest.raises(kind, match="copy=None"), torch.cuda.device(device):
            source.__dlpack__(dl_device=(1, 0), copy=False)


def test_a_copy_meets_a_large_alignment(device):
    copies = [from_dlpack(np.arange(3), device=device, require_alignment=8192) for _ in range(4)]
    assert [(copy.data_ptr() % 8192, copy.tolist()) for copy in copies] == [(0, [0, 1, 2])] * 4


@needs_nvidia
def test_misaligned_data_is_copied(device):
    values, address = np.arange(6, dtype=np.float32), raw_memory(device) + 2
    place = {"device": (GPU, device.index), "data": address}
    octets = from_dlpack(capsule_of(Foreign((24,), dtype=(1, 8, 1), **place)))
    octets.copy_(torch.from_numpy(values.view(np.uint8)))
    copy = from_dlpack(capsule_of(Foreign((6,), **place)))
    assert (copy.data_ptr() % 4, copy.tolist()) == (0, values.tolist())
    with pytest.raises(BufferError, match="not aligned"):
        from_dlpack(capsule_of(Foreign((6,), **place)), copy=False)


@pytest.mark.parametrize("kind", [torch.cuda.OutOfMemoryError, MemoryError])
def test_out_of_memory_is_torchs_error(device, kind):
    with pytest.raises(kind, match="out of memory"):
        from_dlpack(np.lib.stride_tricks.as_strided(np.ones(1), (2**40,), (0,)), device=device)


@pytest.mark.parametrize("stream", [None, -1, 0, 1, 2, "1", 1.0, True, "absent"], ids=repr)
@pytest.mark.parametrize("is_current", [True, False])
def test_native_dlpack_treats_each_stream_as_stock_does(device, stream, is_current):
    def outcome(method):
        with torch.cuda.stream(side), torch.cuda.device(device if is_current else 0):
            try:
                capsule = method(source, **({} if stream == "absent" else {"stream": stream}))
            except Exception as error:
                return type(error), str(error)
        found = open_capsule(capsule)[0]
        return found.device, found.start

    source, side = torch.empty(4, device=device), torch.cuda.Stream(device)
    assert outcome(torch.Tensor.__dlpack__) == outcome(STOCK)


def test_native_dlpack_device_and_move(device):
    tensors = [torch.arange(3).to(device), torch.ones(1), torch.ones(1).pin_memory()]
    stock = list(map(stock_method("__dlpack_device__"), tensors))
    assert [tensor.__dlpack_device__() for tensor in tensors * 2] == stock * 2
    with torch.cuda.device(device):
        assert np.from_dlpack(tensors[0], device="cpu").tolist() == [0, 1, 2]


@pytest.mark.skipif(not DEVICES, reason="needs a GPU")
def test_status_command_and_checker():
    assert "same as torch's" in run(sys.executable, "-m", "torch_dlpack_ext").stdout
    assert (report := check("torch", time_limit=30)), str(report)
    assert report.cases >= 72 + 4 * torch.cuda.device_count()
