"""Round trips with real libraries, through the native methods, over the dtypes that each has."""

import numpy as np
import pytest
import torch
import tvm_ffi

from support import ALL_DTYPES, NATIVE, address_of, bytes_of, numbered
from support.special import SHRUNK_ERROR, conjugated, negated, shrunk
from tools import cxx
from torch_dlpack_ext import from_dlpack, to_dlpack

pytestmark = pytest.mark.filterwarnings("ignore:the array is read-only")


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


NUMPY_DTYPES = [dtype for dtype in ALL_DTYPES if hasattr(np, name_of(dtype))]


def assert_round_trips(there, dtypes, *, shared=True, layouts=None):
    assert len(dtypes) >= 10
    for dtype in dtypes:
        grid = numbered(dtype, 4, 6)
        for source in (
            layouts(grid) if layouts else (grid, grid.t(), grid[1:, ::2], grid[1, 2], grid[:0])
        ):
            back = from_dlpack(there(source))
            assert not shared or not source.numel() or address_of(back) == source.data_ptr()
            assert (back.dtype, back.shape, bytes_of(back)) == (
                dtype,
                source.shape,
                bytes_of(source),
            )


def test_numpy():
    def to_numpy(tensor):
        array = np.from_dlpack(tensor)
        assert (array.dtype.name, array.tobytes()) == (name_of(tensor.dtype), bytes_of(tensor))
        return array

    # An older NumPy makes its imports read-only, which an older torch can protect only by a copy.
    assert_round_trips(to_numpy, NUMPY_DTYPES, shared=to_numpy(torch.ones(1)).flags.writeable)


@pytest.mark.parametrize("export", [lambda tensor: tensor, to_dlpack], ids=["tensor", "capsule"])
def test_tvm_ffi(export):
    assert_round_trips(lambda tensor: tvm_ffi.from_dlpack(export(tensor)), ALL_DTYPES)


@pytest.mark.parametrize("consume", [np.from_dlpack, tvm_ffi.from_dlpack], ids=["numpy", "tvm-ffi"])
@pytest.mark.parametrize(
    ("make", "words"), [(negated, "resolve_neg"), (lambda: shrunk(0), "size|bytes")]
)
def test_no_switch_is_needed_for_a_refusal(consume, make, words):
    with pytest.raises((BufferError, SHRUNK_ERROR), match=words):
        consume(make())


@pytest.mark.once
def test_jax():
    import jax

    def to_jax(tensor):
        array = jax.numpy.from_dlpack(tensor)
        assert (array.dtype.name, array.tobytes()) == (name_of(tensor.dtype), bytes_of(tensor))
        return array

    jax.config.update("jax_enable_x64", True)
    dtypes = [dtype for dtype in ALL_DTYPES if hasattr(jax.numpy, name_of(dtype))]
    assert_round_trips(to_jax, dtypes, shared=False, layouts=lambda g: (g, g.t(), g[0, 0], g[:0]))


@pytest.mark.once
def test_pyarrow():
    import pyarrow

    def to_arrow(tensor):
        if tensor.ndim == 1:
            return pyarrow.array(np.from_dlpack(tensor))
        return pyarrow.Tensor.from_dlpack(tensor)

    dtypes = [d for d in NUMPY_DTYPES if d is not torch.bool and not d.is_complex]
    assert_round_trips(to_arrow, dtypes, layouts=lambda grid: (grid[1], grid, grid.t()))
    assert from_dlpack(pyarrow.array([1, 2, 3]).slice(1)).tolist() == [2, 3]
    with pytest.raises(TypeError, match="null"):
        from_dlpack(pyarrow.array([1, None]))


@pytest.mark.once
def test_nanobind():
    assert_round_trips(cxx.nanobind_module(NATIVE / "nanobind_peer.cpp").echo, ALL_DTYPES)


@pytest.mark.once
@pytest.mark.parametrize("make", [negated, conjugated, lambda: shrunk(0)])
def test_nanobind_finds_no_way_around_a_refusal(make):
    with pytest.raises(TypeError, match="incompatible function arguments"):
        cxx.nanobind_module(NATIVE / "nanobind_peer.cpp").echo(make())


@pytest.mark.once
def test_jax_is_not_told_to_wait_on_stream_minus_one(monkeypatch):
    import jax

    array, requests = jax.numpy.ones(2), []
    export = type(array).__dlpack__
    monkeypatch.setattr(type(array), "__dlpack_device__", lambda _: (2, 0))
    monkeypatch.setattr(
        type(array), "__dlpack__", lambda self, **options: requests.append(options) or export(self)
    )
    cxx.module(NATIVE / "kit_streams.cpp").take(array, None)
    assert requests == [{"max_version": (1, 3)}]
