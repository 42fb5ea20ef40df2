"""The kit's examples with real frameworks. test_packaging.py builds them as a user would."""

import sys

import numpy as np
import pytest
import torch
import tvm_ffi

from support import echo, kit_example, multiply_add, run
from support.special import negated
from torch_dlpack_ext.conformance._raw import COPIED, READ_ONLY, Foreign, Table, open_capsule

COUNTED = [[0, 1, 2], [3, 4, 5]]
SCALED = [[1, 3, 5], [7, 9, 11]]


@pytest.fixture
def axpb():
    return kit_example("axpb").axpb


@pytest.fixture
def array():
    return kit_example("tiny_array").Array(2, 3)


def test_kernel_answers_in_the_callers_framework(axpb, array):
    values = np.array(COUNTED, np.float32)
    values.flags.writeable = np.lib.NumpyVersion(np.__version__) < "2.1.0"
    parameter = torch.nn.Parameter(torch.tensor(values))
    for x, kind in ((values, np.ndarray), (parameter, torch.Tensor), (array, type(array))):
        y = axpb(2, x, 1)
        assert (type(y), np.from_dlpack(y).tolist()) == (kind, SCALED)
    assert axpb(2, parameter, 1).resize_(100).numel() == 100
    assert axpb(2, torch.ones(0, 3), 1).shape == (0, 3)
    assert axpb(2, np.array(3, np.float32), 1) == 7


def test_kernel_on_a_bare_capsule(axpb):
    result = axpb(2, torch.to_dlpack(torch.tensor(COUNTED).float()), 1)
    assert torch.from_dlpack(result).tolist() == SCALED


@pytest.mark.once
def test_kernel_on_jax(axpb):
    import jax

    y = axpb(2, jax.numpy.array(COUNTED, "float32"), 1)
    assert isinstance(y, jax.Array)
    assert y.tolist() == SCALED


def test_kernel_is_linked_to_no_framework():
    needed = run("ldd", kit_example("axpb").__file__).stdout
    assert "libc.so" in needed
    assert "libtorch" not in needed
    assert "libc10" not in needed


@pytest.mark.parametrize(
    ("make", "kind", "words"),
    [
        (lambda: torch.ones(2).double(), TypeError, "expected dtype float32, got float64"),
        (lambda: np.ones(4, np.float32)[::2], BufferError, "expected a contiguous tensor"),
        (negated, BufferError, "resolve_neg"),
        (lambda: [1.0], TypeError, "got list"),
    ],
)
def test_kernel_errors(axpb, make, kind, words):
    x = make()
    references = sys.getrefcount(x)
    with pytest.raises(kind, match=words):
        axpb(2, x, 1)
    assert sys.getrefcount(x) == references


def test_tvm_ffi_takes_the_array_through_its_table(array):
    class TableOnly(type(array)):
        __dlpack__ = None

    x = TableOnly(2, 3)
    assert type(echo(x)) is type(array)
    result = multiply_add()(x, x, x)
    assert type(result) is type(array)
    assert np.from_dlpack(result).tolist() == [[0, 2, 6], [12, 20, 30]]
    assert tvm_ffi.from_dlpack(x).shape == (2, 3)


def test_torch_and_numpy_share_the_arrays_memory(array):
    references = sys.getrefcount(array)
    torch.from_dlpack(array)[0, 0] = 9
    assert np.from_dlpack(array)[0].tolist() == [9, 1, 2]
    assert sys.getrefcount(array) == references


def test_dlpack_keywords(array):
    assert array.__dlpack_device__() == (1, 0)
    assert '"dltensor"' in repr(array.__dlpack__(max_version=(0, 8), stream=None))
    same = array.__dlpack__(max_version=(1, 0), dl_device=(1, 0), copy=False)
    copy = array.__dlpack__(max_version=(2, 0), copy=True)
    (same_tensor, same_flags), (copy_tensor, copy_flags) = open_capsule(same), open_capsule(copy)
    assert (same_flags, copy_flags) == (0, COPIED)
    assert same_tensor.data != copy_tensor.data
    assert same_tensor.read() == copy_tensor.read()


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"stream": 5}, ValueError),
        ({"stream": "0"}, TypeError),
        ({"dl_device": (2, 0)}, BufferError),
        ({"dl_device": "cpu"}, TypeError),
        ({"max_version": 1}, TypeError),
        ({"copy": "never"}, TypeError),
        ({"colour": 1}, TypeError),
    ],
    ids=str,
)
def test_bad_dlpack_keywords(array, options, kind):
    references = sys.getrefcount(array)
    with pytest.raises(kind):
        array.__dlpack__(**options)
    assert sys.getrefcount(array) == references


def test_read_only_memory_needs_the_versioned_format(array):
    imported = Table.of(type(array)).import_(Foreign(flags=READ_ONLY).managed).value
    capsule = imported.__dlpack__(max_version=(1, 0))
    assert open_capsule(capsule)[1] == READ_ONLY
    with pytest.raises(BufferError, match="max_version"):
        imported.__dlpack__()
