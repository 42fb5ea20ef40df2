"""Read-only memory is imported as copy-on-write from torch 2.13, and copied at once before."""

import ctypes
import io
import mmap

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from support import NATIVE, SANITIZED, address_of, echo, needs_torch, run_python
from tools import cxx
from torch_dlpack_ext import from_dlpack, to_dlpack
from torch_dlpack_ext.conformance._raw import READ_ONLY, Foreign

pytestmark = [pytest.mark.contract, pytest.mark.filterwarnings("error")]
IS_LAZY = torch.__version__ >= "2.13"
lazily = needs_torch("2.13")


@pytest.fixture
def array(tmp_path):
    """On pages that a write crashes on."""
    (tmp_path / "file").write_bytes(bytes(range(8)))
    with open(tmp_path / "file") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


def add_through_numpy(holder):
    exported = np.from_dlpack(holder[0])
    ctypes.memmove(exported.ctypes.data, bytes(range(1, 9)), 8)
    return holder[0]


def add_to_read_only_export(holder):
    capsule = to_dlpack(holder.pop(), read_only=True)
    return from_dlpack(capsule).add_(1)


WRITES = {
    "in place": lambda holder: holder[0].add_(1),
    "a view": lambda holder: holder.pop().view(2, 4).add_(1).flatten(),
    "out=": lambda holder: torch.add(holder[0], 1, out=holder[0]),
    "numpy()": lambda holder: np.add(holder[0].numpy(), 1, out=holder[0].numpy()),
    "share_memory_": lambda holder: holder[0].share_memory_().add_(1),
    "a round trip": lambda holder: echo(holder.pop()).add_(1),
    "a writable export": add_through_numpy,
    "a read-only export": add_to_read_only_export,
}


@pytest.mark.parametrize("write", WRITES)
def test_no_write_reaches_the_memory(array, write):
    assert WRITES[write]([from_dlpack(array)]).tolist() == list(range(1, 9))
    assert array.tolist() == list(range(8))


def test_reading_shares_the_memory(array):
    tensor = from_dlpack(array[2::2])
    assert (tensor.sum(), (tensor + tensor).tolist()) == (12, [4, 8, 12])
    assert from_dlpack(to_dlpack(tensor, read_only=True)).max() == 6
    assert from_dlpack(tensor, copy=True).tolist() == [2, 4, 6]
    assert (address_of(tensor) == array.ctypes.data + 2) == IS_LAZY


@pytest.mark.parametrize(
    "view", [lambda a: a.reshape(2, 4).T, lambda a: np.broadcast_to(a[2:], (1 << 40, 6))]
)
def test_the_layout_stays_so_a_broadcast_array_does_not_grow(array, view):
    tensor = from_dlpack(view(array))
    assert tensor.data_ptr() != view(array).ctypes.data
    assert (tensor.stride(), tensor[:4].tolist()) == (view(array).strides, view(array)[:4].tolist())
    with pytest.raises(BufferError, match="strides"):
        from_dlpack(view(array), require_contiguous=True)


@lazily
@pytest.mark.skipif(SANITIZED, reason="the sanitiser reports the request itself")
def test_a_copy_that_runs_out_of_memory_is_tried_again(table):
    foreign = Foreign((2,), (1 << 55,), flags=READ_ONLY)
    before, first = bytes(foreign.memory), table.import_(foreign.managed).value[:1]
    for _ in range(2):
        with pytest.raises(RuntimeError, match="allocate"):
            first.fill_(5)
    del first
    assert (bytes(foreign.memory), foreign.deleted) == (before, 1)


@lazily
def test_the_copy_can_be_made_inside_parallel_for(array):
    probe = ctypes.PyDLL(str(cxx.shared(NATIVE / "toy_backend.cpp", cxx.torch_flags())))
    tensor = from_dlpack(array)
    probe.add_one_in_parallel(ctypes.c_void_p(tensor._cdata))
    assert (tensor.tolist(), array.tolist()) == (list(range(1, 9)), list(range(8)))


def test_views_see_the_write(array):
    tensor = from_dlpack(array)
    view = tensor[6:]
    tensor.zero_()
    assert view.tolist() == [0, 0]


def test_it_can_be_saved(array):
    torch.save(from_dlpack(array), file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True).tolist() == list(range(8))


@pytest.mark.skipif(IS_LAZY, reason="this torch has copy-on-write")
def test_the_table_shares_as_stock_does(table):
    foreign = Foreign(flags=READ_ONLY)
    assert table.import_(foreign.managed).value.data_ptr() == foreign.managed.tensor.start


@lazily
@pytest.mark.parametrize("shape", [(2, 3), (), (0, 3)], ids=str)
@pytest.mark.parametrize("writes", [True, False])
def test_the_table_does_the_same_and_calls_the_deleter_once(table, shape, writes):
    foreign = Foreign(shape, flags=READ_ONLY, byte_offset=8)
    before, view = foreign.managed.tensor.read(), table.import_(foreign.managed).value[None]
    watched = StorageWeakRef(view.untyped_storage())
    if writes:
        assert view.fill_(5).eq(5).all()
    assert (foreign.managed.tensor.read(), foreign.deleted) == (before, 0)
    del view
    assert foreign.deleted == 1 and watched.expired()


def test_copy_false_shares_for_good():
    array = np.zeros(3)
    locked = array.view()
    locked.flags.writeable = False
    with pytest.warns(UserWarning, match="copy=False shares it for good"):
        tensor = from_dlpack(locked, copy=False)
    assert tensor.data_ptr() == array.ctypes.data


@pytest.mark.once
def test_a_jax_array_is_not_changed():
    import jax

    array = jax.numpy.zeros(3)
    tensor = from_dlpack(array)
    assert (address_of(tensor) == array.unsafe_buffer_pointer()) == IS_LAZY
    assert (tensor.add_(1).tolist(), array.tolist()) == ([1] * 3, [0] * 3)
    assert from_dlpack(array, copy=False).data_ptr() == array.unsafe_buffer_pointer()


def test_nor_is_an_array_of_a_class_of_tensorflows():
    values = np.zeros(3)
    members = {"__dlpack__": lambda _, **options: values.__dlpack__(**options)}
    members["__dlpack_device__"] = lambda _: (1, 0)
    eager = type("tensorflow.python.framework.ops.EagerTensor", (), members)
    assert (from_dlpack(eager()).add_(1).tolist(), values.tolist()) == ([1] * 3, [0] * 3)


def test_threads_that_race_for_the_copy_get_the_right_values():
    run_python("""
        import threading, weakref, numpy as np, torch, torch_dlpack_ext as ours
        from concurrent.futures import ThreadPoolExecutor
        torch.set_num_threads(1)
        def read(tensor):
            barrier.wait()
            return torch.nn.functional.channel_shuffle(tensor, 2).min().item()
        def write(view):
            barrier.wait()
            view.add_(1)
        def both(work, tensors):
            with ThreadPoolExecutor(2) as pool:
                return list(pool.map(work, tensors))
        barrier, array = threading.Barrier(2), np.ones((1, 4, 1024, 1024), "f")
        array.flags.writeable = False
        for _ in range(8):
            assert both(read, [ours.from_dlpack(array)] * 2) == [1, 1]
            tensor = ours.from_dlpack(array)
            both(write, tensor[0, :2, 0, 0])
            assert tensor[0, :3, 0, 0].tolist() == [2, 2, 1]
        assert array.max() == 1
        alive = weakref.ref(array)
        del array, tensor
        assert alive() is None
    """)


def test_a_lazy_clone_of_the_copy_may_be_written(array):
    tensor = from_dlpack(array).add_(1)
    clone = tensor._lazy_clone().add_(1)
    assert (array[0], tensor.add_(2)[0], clone[0]) == (0, 3, 2)
