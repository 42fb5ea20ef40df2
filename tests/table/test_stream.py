"""current_work_stream without an accelerator; test_backend.py and tests/cuda have the rest."""

import ctypes

import pytest
import torch

from _torch_dlpack_ext import library
from support import assert_refused
from torch_dlpack_ext.conformance import _raw

pytestmark = pytest.mark.contract


@pytest.mark.parametrize("device_type", [*_raw.HOST_TYPES, _raw.METAL, _raw.EXT_DEV, 7, 99])
def test_devices_without_streams(table, device_type):
    outcome = table.stream(device_type)
    assert (outcome.code, outcome.value, outcome.error) == (0, 0, None)


@pytest.mark.parametrize("device_type", [_raw.CUDA, _raw.ROCM, _raw.CUDA_MANAGED, 14])
@pytest.mark.parametrize("device_id", [-1, 100, 256])
def test_a_stream_that_cannot_be_found_is_an_error(table, device_type, device_id):
    assert_refused(table.stream(device_type, device_id), "torch has no device")


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="needs a machine without a GPU")
def test_no_gpu_is_an_error(table):
    assert_refused(table.stream(_raw.CUDA), "no device cuda:0")
    assert_refused(table.import_(_raw.Foreign(device=(_raw.CUDA, 0)).managed), "no device cuda:0")
    ((kind, message),) = table.allocate(_raw.DLTensor.make((2,), device=(_raw.CUDA, 0))).error
    assert (kind, "no device cuda:0" in message) == ("ValueError", True)


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="needs a machine without a GPU")
def test_no_gpu_is_an_error_also_after_fake_mode_has_pretended(table):
    from torch._subclasses.fake_tensor import FakeTensorMode

    with FakeTensorMode():
        torch.empty(1, device="cuda")
    foreign = _raw.Foreign(device=(_raw.CUDA, 0))
    for outcome in (table.stream(_raw.CUDA), table.import_(foreign.managed)):
        if torch.version.cuda:
            # Recent CUDA builds go on pretending to have the device. The error is then torch's own
            # RuntimeError from starting CUDA, which tells the user more than ours could.
            assert outcome.code == -1
            assert isinstance(outcome.error, BufferError | RuntimeError)
        else:
            assert_refused(outcome, "no device cuda:0")
    assert foreign.deleted == 0


def test_gpu_builds_resolve_the_stream_function():
    assert library.obtain().resolves_gpu_stream() == bool(torch.version.cuda or torch.version.hip)


def test_failure_without_the_gil_does_not_crash(table):
    prototype = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_void_p)
    # ctypes reports the exception that is left pending as it sees fit.
    with pytest.raises((SystemError, BufferError)):
        prototype(table.stream_slot)(_raw.CUDA, 100, ctypes.byref(ctypes.c_void_p()))
        ctypes.pythonapi.PyErr_Occurred()
