"""Random chains of views, over all dtypes."""

import importlib.machinery
import os
import shutil

import pytest
import torch
from hypothesis import given

from _torch_dlpack_ext import library, store
from support import ATEN_DTYPES, DTYPES, FORCE_ATEN, bytes_of, same_storage
from support.strategies import SEEDED, views
from torch_dlpack_ext.conformance._raw import Table

pytestmark = pytest.mark.contract


def summary(out):
    return out.data, out.byte_offset, out.device, out.dtype, out.shape, out.strides


@SEEDED
@given(views(DTYPES))
def test_an_independent_reader_sees_the_values(tensor):
    table = Table.of(torch.Tensor)
    managed = table.export(tensor).value
    assert managed.tensor.read() == bytes_of(tensor)
    assert summary(table.borrow(tensor).value) == summary(managed.tensor)
    back = table.import_(managed).value
    assert (back.dtype, back.shape, back.stride()) == (tensor.dtype, tensor.shape, tensor.stride())
    assert bytes_of(back) == bytes_of(tensor)
    if tensor.numel() != 0:
        assert back.data_ptr() == tensor.data_ptr()


@pytest.mark.skipif(FORCE_ATEN, reason="loads the ATen path itself")
def test_tuned_and_aten_paths_agree(table, tmp_path):
    # A second copy of the library has its own state, so each table is foreign to the other.
    copy = tmp_path / f"copy{importlib.machinery.EXTENSION_SUFFIXES[-1]}"
    shutil.copy(library.obtain().__file__, copy)
    os.environ["TORCH_DLPACK_EXT_FORCE_ATEN"] = "Yes"
    general = Table.from_address(store.load_unchecked(copy).table_address)

    @SEEDED
    @given(views(ATEN_DTYPES))
    def agree(tensor):
        ours, theirs = table.export(tensor).value, general.export(tensor).value
        assert summary(ours.tensor) == summary(theirs.tensor)
        left, right = general.import_(ours).value, table.import_(theirs).value
        assert (left.dtype, left.shape, left.stride()) == (right.dtype, right.shape, right.stride())
        assert bytes_of(left) == bytes_of(right) == bytes_of(tensor)
        assert not same_storage(left, tensor)

    agree()
