"""managed_tensor_allocator, which the helper calls without the GIL."""

import pytest
import torch

from support import DTYPES, SANITIZED, bytes_of
from support.special import CONTEXTS
from torch_dlpack_ext.conformance import _raw
from torch_dlpack_ext.conformance._raw import DLTensor

pytestmark = pytest.mark.contract


@pytest.mark.parametrize("shape", [(2, 3, 4), (), None, (2, 0, 3), (1,) * 64], ids=str)
def test_contiguous_memory(table, shape):
    # Only dtype, ndim, shape and device may be read.
    prototype = DLTensor.make(shape, [-7] * len(shape or ()), data=1, byte_offset=99)
    outcome = table.allocate(prototype)
    managed, reference = outcome.value, torch.empty(shape or ())
    assert (outcome.code, outcome.error) == (0, [])
    assert (managed.major, managed.minor, managed.flags) == (1, 3, 0)
    assert (managed.tensor.shape, managed.tensor.strides) == (reference.shape, reference.stride())
    assert (managed.tensor.byte_offset, managed.tensor.start % 64) == (0, 0)
    assert (managed.tensor.data is None) == (reference.numel() == 0)
    assert table.import_(managed).value.fill_(2).sum() == 2 * reference.numel()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes(table, dtype):
    tensor = table.import_(table.allocate(DLTensor.make((5,), dtype=DTYPES[dtype])).value).value
    assert (tensor.dtype, tensor.untyped_storage().nbytes()) == (dtype, 5 * dtype.itemsize)


@pytest.mark.parametrize("context", CONTEXTS)
def test_real_memory_whatever_mode_is_active(table, context):
    managed = CONTEXTS[context](lambda: table.allocate(DLTensor.make((4,)))).value
    assert table.import_(managed).value.fill_(1).tolist() == [1] * 4


@pytest.mark.parametrize("dtype", [torch.half, torch.complex64, torch.int16, torch.bool], ids=str)
def test_deterministic_mode_fills_as_torch_empty_does(table, dtype):
    torch.use_deterministic_algorithms(True)
    managed = table.allocate(DLTensor.make((3, 5), dtype=DTYPES[dtype])).value
    assert managed.tensor.read() == bytes_of(torch.empty(3, 5, dtype=dtype))


def test_torchs_profiler_sees_the_memory(table):
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        table.allocate(DLTensor.make((1234,))).value.delete()
    sizes = [event.nbytes() for event in profile.kineto_results.events()]
    assert [size for size in sizes if size] == [4936, -4936]


BAD = {
    "negative ndim": ({"shape": (2,), "ndim": -1}, "ndim is -1"),
    "rank": ({"shape": (2,), "ndim": 1025}, "ndim is 1025"),
    "null shape": ({"shape": None, "ndim": 1}, "shape is NULL"),
    "negative size": ({"shape": (2, -1)}, "size -1 on axis 1"),
    "size overflow": ({"shape": (2**62, 2)}, "overflows"),
    "byte overflow": ({"shape": (2**62,)}, "overflow"),
    "dtype": ({"shape": (2,), "dtype": (3, 64, 1)}, "no dtype for handle64"),
    "device": ({"shape": (2,), "device": (99, 0)}, "no device"),
    "absent gpu": ({"shape": (2,), "device": (_raw.CUDA, 100)}, "no device cuda:100"),
    "managed": ({"shape": (2,), "device": (_raw.CUDA_MANAGED, 0)}, "ask for cuda"),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_prototype_is_a_value_error(table, case):
    fields, words = BAD[case]
    outcome = table.allocate(DLTensor.make(**fields))
    ((kind, message),) = outcome.error
    assert (outcome.code, kind) == (-1, "ValueError")
    assert words in message
    assert table.allocate(DLTensor.make(**fields), set_error=False).code == -1


@pytest.mark.skipif(SANITIZED, reason="the sanitiser reports the request itself")
def test_out_of_memory_is_a_memory_error(table):
    outcome = table.allocate(DLTensor.make((2**58,)))
    ((kind, message),) = outcome.error
    assert (outcome.code, kind) == (-1, "MemoryError")
    assert str(2**60) in message
    assert "\n" not in message
