"""managed_tensor_to_py_object_no_sync."""

import ctypes
import itertools

import pytest
import torch

from support import DTYPES, assert_refused, bytes_of, same_memory
from support.special import CONTEXTS
from torch_dlpack_ext.conformance import _raw
from torch_dlpack_ext.conformance._raw import DLTensor, Foreign

pytestmark = pytest.mark.contract


@pytest.mark.parametrize("shape", [(2, 3), (), None, (0, 3), (1, 1), (2, 1, 2, 3)], ids=str)
def test_every_combination_of_the_optional_fields(table, shape):
    strided = [5**axis for axis in range(len(shape or ()))]
    for strides, offset, deleter, version in itertools.product(
        (None, strided), (0, 12), (True, False), ((1, 0), (1, 3), (1, 99))
    ):
        foreign = Foreign(shape, strides, byte_offset=offset, deleter=deleter, version=version)
        source = foreign.managed.tensor
        tensor = table.import_(foreign.managed).value
        assert type(tensor) is torch.Tensor
        assert (tensor.shape, tensor.stride()) == (source.shape, source.strides)
        assert bytes_of(tensor) == source.read()
        assert tensor.numel() == 0 or tensor.data_ptr() == source.start
        view = tensor[None]
        del tensor
        assert foreign.deleted == 0
        del view
        assert foreign.deleted == deleter


@pytest.mark.parametrize(
    ("shape", "strides"),
    [
        ((2, 3), (3, 1)),
        ((2, 3), (1, 2)),
        ((2, 3), (0, 1)),
        ((1, 3), (9, 1)),
        ((0, 3), (1, 7)),
        ((2, 1, 3, 3), (9, 9, 3, 1)),
        ((2, 3, 2, 2), (12, 1, 6, 3)),
        ((2, 3, 2, 2, 2), (24, 1, 12, 6, 3)),
        ((2,) * 7, (64, 32, 16, 8, 4, 2, 1)),
    ],
)
def test_layout_flags_are_torchs_own(table, shape, strides):
    tensor = table.import_(Foreign(shape, strides).managed).value
    reference = torch.empty_strided(shape, strides)
    for layout in (torch.contiguous_format, torch.channels_last, torch.channels_last_3d):
        assert tensor.is_contiguous(memory_format=layout) == reference.is_contiguous(
            memory_format=layout
        )
    assert (tensor.numel(), tensor.clone().stride()) == (
        reference.numel(),
        reference.clone().stride(),
    )
    assert tensor.untyped_storage().nbytes() == reference.untyped_storage().nbytes()


def test_no_elements_with_null_data_and_an_offset(table):
    foreign = Foreign((0, 3), data=None, byte_offset=8)
    assert table.import_(foreign.managed).value.shape == (0, 3)
    assert foreign.deleted == 1


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes(table, dtype):
    foreign = Foreign((2, 3), (1, 4), dtype=DTYPES[dtype], byte_offset=16)
    tensor = table.import_(foreign.managed).value
    assert (tensor.dtype, bytes_of(tensor)) == (dtype, foreign.managed.tensor.read())


@pytest.mark.parametrize("context", CONTEXTS)
def test_plain_tensor_whatever_mode_is_active(table, context):
    foreign = Foreign()
    tensor = CONTEXTS[context](lambda: table.import_(foreign.managed)).value
    assert (type(tensor), tensor.device.type) == (torch.Tensor, "cpu")
    assert tensor.data_ptr() == foreign.managed.tensor.start


def test_result_is_a_full_python_tensor(table):
    tensor = table.import_(Foreign().managed).value.zero_().requires_grad_()
    tensor.label = "kept"
    view = tensor[0]
    del tensor
    view.sum().backward()
    assert (view._base.label, view._base.grad.tolist()) == ("kept", [[1, 1, 1], [0, 0, 0]])


@pytest.mark.parametrize("device_type", [_raw.CUDA_HOST, _raw.ROCM_HOST])
def test_pinned_memory_is_a_cpu_tensor(table, device_type):
    assert table.import_(Foreign(device=(device_type, 0)).managed).value.device.type == "cpu"


@pytest.mark.parametrize("flags", [_raw.READ_ONLY, _raw.COPIED, _raw.PADDED])
def test_flags_that_do_not_change_the_values(table, flags):
    foreign = Foreign(flags=flags)
    assert bytes_of(table.import_(foreign.managed).value) == foreign.managed.tensor.read()


MALFORMED = {
    "major 2": ({"version": (2, 0), "shape": None, "ndim": 9}, "version 2.0"),
    "major 0": ({"version": (0, 8)}, "version 0.8"),
    "negative ndim": ({"ndim": -1}, "ndim is -1"),
    "rank above the limit": ({"ndim": 2**31 - 1}, "from 0 to 1024"),
    "negative size": ({"shape": (2, -3)}, "size -3 on axis 1"),
    "negative size after a zero": ({"shape": (0, -3)}, "size -3 on axis 1"),
    "negative stride": ({"strides": (3, -1), "byte_offset": 8}, "stride -1 on axis 1"),
    "negative stride on size 1": ({"shape": (1, 3), "strides": (-3, 1)}, "stride -3 on axis 0"),
    "lowest stride": ({"strides": (-(2**63), 1)}, "axis 0 overflows"),
    "null shape": ({"shape": None, "ndim": 2}, "shape is NULL"),
    "null data": ({"data": None}, "data is NULL with 6"),
    "null data with an offset": ({"data": None, "byte_offset": 4096}, "data is NULL"),
    "size overflow": ({"shape": (2**62, 4)}, "axis 1 overflows"),
    "size overflow when empty": ({"shape": (0, 2**62, 4)}, "axis 2 overflows"),
    "byte overflow": ({"shape": (2**62,)}, "overflow the byte count"),
    "stride overflow": ({"strides": (1, 2**62)}, "axis 1 overflows"),
    "offset overflow": ({"byte_offset": 2**64 - 8}, "byte_offset"),
    "address overflow": ({"data": 2**64 - 8}, "overflows the address range"),
    "complex128 off 16": ({"dtype": (5, 128, 1), "byte_offset": 8}, "not aligned to the 16 bytes"),
    "unknown code": ({"dtype": (34, 32, 1)}, "no dtype for code 34"),
    "odd bits": ({"dtype": (2, 33, 1)}, "no dtype for float33"),
    "zero bits": ({"dtype": (0, 0, 1)}, "has no size"),
    "zero lanes": ({"dtype": (2, 32, 0)}, "has no size"),
    "lanes": ({"dtype": (2, 32, 4)}, "float32 x4"),
    "packed int4": ({"dtype": (0, 4, 1)}, "int4"),
    "padded fp4": ({"dtype": (17, 4, 2), "flags": _raw.PADDED}, "float4_e2m1fn"),
    "unknown device": ({"device": (99, 0)}, "no device device type 99"),
    "vulkan": ({"device": (7, 0)}, "no device"),
    "absent gpu": ({"device": (_raw.CUDA, 100)}, "no device cuda:100"),
    "wrapping gpu id": ({"device": (_raw.CUDA, 256)}, "no device cuda:256"),
    "negative gpu id": ({"device": (_raw.ROCM, -1)}, "no device rocm:-1"),
    "absent backend": ({"device": (_raw.EXT_DEV, 0)}, "no device ext_dev:0"),
}


@pytest.mark.parametrize("case", MALFORMED)
def test_refused_without_calling_the_deleter(table, case):
    fields, words = MALFORMED[case]
    foreign = Foreign(**fields)
    assert_refused(table.import_(foreign.managed), words)
    assert foreign.deleted == 0


def test_the_highest_rank_makes_a_round_trip(table):
    tensor = table.import_(Foreign((1,) * 1023 + (2,)).managed).value
    assert table.export(tensor).value.tensor.shape == (1,) * 1023 + (2,)


def rewrapped(managed):
    """As a consumer hands it back: its own struct and deleter around a copy of the DLTensor."""
    foreign = Foreign()
    ctypes.pointer(foreign.managed.tensor)[0] = managed.tensor
    return foreign


def test_own_export_is_an_ordinary_import(table):
    source = torch.arange(24.0).reshape(4, 6).t()
    foreign = rewrapped(table.export(source).value)
    for managed in (table.export(source).value, foreign.managed):
        back = table.import_(managed).value.add_(1)
        assert same_memory(back, source) and not back.untyped_storage().resizable()
    assert (source._version, foreign.deleted) == (0, 0)
    del back
    assert foreign.deleted == 1


@pytest.mark.parametrize("shape", [(2, 3), (), (0,), (1,) * 20])
def test_own_allocation_that_nobody_else_has_can_be_resized(table, shape):
    managed = table.allocate(DLTensor.make(shape)).value
    assert table.import_(managed).value.resize_(1000).fill_(1).sum() == 1000


def test_a_consumers_struct_around_own_allocation_lives_until_the_last_view_dies(table):
    foreign = rewrapped(table.allocate(DLTensor.make((2, 3))).value)
    view = table.import_(foreign.managed).value[1]
    assert (foreign.deleted, view.untyped_storage().resizable()) == (0, False)
    del view
    assert foreign.deleted == 1


def test_own_allocation_that_was_narrowed_in_place_keeps_its_memory(table):
    managed = table.allocate(DLTensor.make((1 << 24,), dtype=DTYPES[torch.uint8])).value
    managed.tensor.byte_offset = 64
    managed.tensor.shape_pointer[0] = 8
    assert table.import_(managed).value.fill_(1).tolist() == [1] * 8
