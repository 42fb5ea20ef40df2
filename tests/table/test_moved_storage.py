"""An export keeps its memory when the storage is given other memory, and frees it afterwards."""

import gc
import io
import multiprocessing
import os
import queue
import random
import threading
import weakref

import numpy as np
import pytest
import torch
import tvm_ffi

from support import echo, run_python, same_storage
from support.memory import COUNT, is_mapped
from torch_dlpack_ext import from_dlpack, to_dlpack

pytestmark = [pytest.mark.contract, pytest.mark.linux]


def sevens():
    return torch.full((COUNT,), 7, dtype=torch.int32)


def write_after_lazy_clone(source):
    sibling = torch._lazy_clone(source)
    source.add_(1)
    del sibling


def through_a_queue(source):
    pipe = multiprocessing.get_context("fork").SimpleQueue()
    pipe.put(source)
    pipe.get()


MOVES = {
    "resize_": lambda source: source.resize_(COUNT + 1024),
    "out=": lambda source: torch.ones(COUNT + 1024, dtype=torch.int32, out=source.resize_(0)),
    "storage freed": lambda source: source.untyped_storage().resize_(0),
    "storage shrunk": lambda source: source.untyped_storage().resize_(8),
    "share_memory_": torch.Tensor.share_memory_,
    "queue": through_a_queue,
    "set_": torch.Tensor.set_,
    "write after a lazy clone": write_after_lazy_clone,
}
# How to export, and how to read that export later.
READERS = {
    "numpy": (np.from_dlpack, np.asarray),
    "tvm-ffi": (tvm_ffi.from_dlpack, np.from_dlpack),
    "capsule": (to_dlpack, from_dlpack),
    "copy": (to_dlpack, lambda capsule: from_dlpack(capsule, copy=True)),
    "read-only": (lambda source: to_dlpack(source, read_only=True), from_dlpack),
    "part": (lambda source: echo(source[1:]), torch.as_tensor),
}


@pytest.mark.parametrize(
    ("move", "reader"),
    [
        *((move, "numpy") for move in MOVES),
        *(("storage freed", reader) for reader in READERS if reader != "numpy"),
        *(("set_", reader) for reader in READERS if reader != "numpy"),
    ],
)
def test_the_export_shows_the_old_values_until_it_dies(move, reader):
    gc.disable()
    source, (export, read) = sevens(), READERS[reader]
    address, kept = source.data_ptr(), export(source)
    MOVES[move](source)
    assert source.data_ptr() != address
    if source.untyped_storage().nbytes() >= source.nbytes:
        source.zero_()
    assert (read(kept) == 7).all()
    del kept
    assert not is_mapped(address)


def loaded(folder, **options):
    torch.save(sevens(), folder / "sevens")
    return torch.load(folder / "sevens", weights_only=True, **options)


def from_file(folder):
    sevens().numpy().tofile(folder / "sevens")
    return torch.from_file(str(folder / "sevens"), size=COUNT, dtype=torch.int32)


def free(source):
    source.untyped_storage().resize_(0)


SOURCES = {
    "from_numpy": (lambda _: torch.from_numpy(np.full(COUNT, 7, "i")), MOVES["share_memory_"]),
    "imported": (lambda _: from_dlpack(np.full(COUNT, 7, "i")), MOVES["share_memory_"]),
    "part of another": (lambda _: echo(sevens()[1:]), MOVES["share_memory_"]),
    "loaded": (loaded, MOVES["share_memory_"]),
    "loaded with mmap": (lambda folder: loaded(folder, mmap=True), MOVES["share_memory_"]),
    "from_file": (from_file, lambda source: source.untyped_storage()._share_filename_cpu_()),
    "shared": (lambda _: sevens().share_memory_(), free),
}


@pytest.mark.parametrize("leaves_storage", [False, True])
@pytest.mark.parametrize("kind", SOURCES)
def test_so_does_one_of_memory_from_elsewhere(kind, leaves_storage, tmp_path):
    make, move = SOURCES[kind]
    move = MOVES["set_"] if leaves_storage else move
    source = make(tmp_path)
    gc.collect()
    address, array = source.data_ptr(), np.from_dlpack(source)
    move(source)
    assert source.data_ptr() != address and (array == 7).all()
    del array
    assert not is_mapped(address)


def test_exported_shared_memory_is_still_shared():
    source = torch.zeros(4).share_memory_()
    arrays = [np.from_dlpack(source) for _ in range(2)]
    pipe = multiprocessing.get_context("fork").SimpleQueue()
    pipe.put(source)
    pipe.get().add_(1)
    assert source.is_shared() and [array.tolist() for array in arrays] == [[1] * 4] * 2


def test_shared_memory_that_was_exported_closes_its_file():
    before = len(os.listdir("/proc/self/fd"))
    np.from_dlpack(torch.zeros(4).share_memory_())
    assert len(os.listdir("/proc/self/fd")) == before


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2)], ids=str)
def test_the_last_of_several_exports_frees_it(order):
    source, others = sevens(), [np.from_dlpack(torch.ones(1)) for _ in range(3000)]
    address, arrays = source.data_ptr(), [np.from_dlpack(source[at:]) for at in range(3)]
    free(source)
    for at in order:
        assert arrays[at][-1] == 7
        arrays[at] = None
    assert not is_mapped(address) and len(others) == 3000


def test_each_of_many_storages_frees_its_own_memory_when_its_export_dies():
    owners = [np.full(4, number) for number in range(5000)]
    alive, sources = list(map(weakref.ref, owners)), list(map(torch.from_numpy, owners))
    arrays = dict(enumerate(map(np.from_dlpack, sources)))
    owners.clear()
    for number in random.Random(0).sample(range(5000), 5000):
        sources[number].share_memory_()
        assert alive[number]() is not None and arrays.pop(number).tolist() == [number] * 4
        assert alive[number]() is None
        sources[number] = None


def test_a_storage_that_is_no_longer_exported_frees_at_once():
    source = sevens()
    address = np.from_dlpack(source).ctypes.data
    free(source)
    assert not is_mapped(address)


def test_a_storage_is_freed_and_restored_as_fsdp_does():
    source, arrays = torch.zeros(256), []
    for step in range(50):
        arrays.append(np.from_dlpack(source.fill_(step)))
        free(source)
        source.untyped_storage().resize_(1024)
    assert [array.tolist() for array in arrays] == [[step] * 256 for step in range(50)]


def test_an_exported_storage_can_still_be_cloned_lazily_and_saved():
    source = torch.arange(4.0)
    array, clone, file = np.from_dlpack(source), torch._lazy_clone(source), io.BytesIO()
    assert clone.add_(1).tolist() == [1, 2, 3, 4]
    # It is the last sharer, so it takes the memory back.
    assert source.add_(2).tolist() == array.tolist() == [2, 3, 4, 5]
    torch.save(source, file)
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True).tolist() == [2, 3, 4, 5]


def test_memory_that_the_storage_never_owned_is_not_gone():
    owner = torch.arange(4.0)
    storage = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), owner.device, 16)
    source = torch.empty(0).set_(storage)
    capsule = to_dlpack(source)
    source.share_memory_()
    back = from_dlpack(capsule)
    assert back.data_ptr() == owner.data_ptr() and not same_storage(back, source)


def test_moves_race_with_deleters(table):
    def delete():
        for managed in iter(exports.get, None):
            right.append(managed[0].tensor.read() == managed[1])
            managed[0].delete(with_gil=False)

    exports, right, source = queue.SimpleQueue(), [], torch.zeros(64, dtype=torch.uint8)
    threads = [threading.Thread(target=delete) for _ in range(2)]
    for thread in threads:
        thread.start()
    for step in range(2000):
        exports.put((table.export(source.fill_(step % 251)).value, bytes([step % 251] * 64)))
        free(source)
        source.untyped_storage().resize_(64)
    for _ in threads:
        exports.put(None)
    for thread in threads:
        thread.join()
    assert right == [True] * 2000


def test_memory_that_is_still_kept_does_not_disturb_the_exit():
    run_python("""
        import numpy as np, torch
        source = torch.ones(8)
        array, once = np.from_dlpack(source), torch.ones(8)
        np.from_dlpack(once)
        source.resize_(1 << 20)
    """)


@pytest.mark.filterwarnings("ignore:fbgemm")
@pytest.mark.skipif("fbgemm" not in torch.backends.quantized.supported_engines, reason="needs x86")
def test_torch_still_knows_a_packed_matrix_by_its_deleter():
    packed = torch.fbgemm_pack_gemm_matrix_fp16(torch.eye(2))
    np.from_dlpack(packed)
    product = torch.fbgemm_linear_fp16_weight(torch.ones(1, 2), packed, torch.zeros(2))
    assert product.tolist() == [[1, 1]]
