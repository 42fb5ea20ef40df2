"""What an owning export keeps alive, and how it lets go."""

import ctypes
import gc
import io
import threading
import weakref

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from support import same_memory, threads_library
from support.memory import is_mapped, watchable
from torch_dlpack_ext.conformance._raw import Foreign

pytestmark = pytest.mark.contract


class Owner:
    pass


def grid():
    return torch.arange(6.0).reshape(2, 3).clone()


CHANGES = {
    "t_": lambda module: module.weight.t_(),
    "unsqueeze_": lambda module: module.weight.unsqueeze_(0),
    "set_": lambda module: module.weight.set_(torch.zeros(7)),
    "data": lambda module: setattr(module.weight, "data", torch.zeros(2, 3)),
    "half": lambda module: module.half(),
    "del": lambda module: delattr(module, "weight"),
}


@pytest.mark.linux
@pytest.mark.parametrize("change", CHANGES)
def test_export_outlives_changes_to_its_source(table, change):
    module = torch.nn.Module()
    module.weight = torch.nn.Parameter(watchable(grid()))
    address = module.weight.data_ptr()
    managed = table.export(module.weight).value
    values = managed.tensor.read()
    with torch.no_grad():
        CHANGES[change](module)
    del module
    gc.collect()
    assert is_mapped(address)
    assert (managed.tensor.shape, managed.tensor.strides) == ((2, 3), (3, 1))
    assert managed.tensor.read() == values
    managed.delete()
    assert not is_mapped(address)


FOREIGN = {
    "frombuffer": lambda table: torch.frombuffer(bytearray(24), dtype=torch.float32),
    "from_numpy": lambda table: torch.from_numpy(grid().numpy().copy()),
    "import without a deleter": lambda table: table.import_(Foreign(deleter=False).managed).value,
}


@pytest.mark.parametrize("with_gil", [True, False])
@pytest.mark.parametrize("source", FOREIGN)
def test_foreign_memory_keeps_the_python_tensor(table, source, with_gil):
    tensor = FOREIGN[source](table)
    tensor.owner = Owner()
    owner = weakref.ref(tensor.owner)
    managed = table.export(tensor).value
    del tensor
    gc.collect()
    assert owner() is not None
    managed.delete(with_gil=with_gil)
    assert owner() is None


def loaded():
    file = io.BytesIO()
    torch.save(grid(), file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def with_storage_object():
    tensor = grid()
    tensor.untyped_storage()
    return tensor


@pytest.mark.parametrize("with_gil", [True, False])
@pytest.mark.parametrize(
    "make", [grid, with_storage_object, loaded, lambda: grid().share_memory_()]
)
def test_the_deleter_frees_before_it_returns_on_its_own_thread(table, make, with_gil):
    def work():
        tensor = make()
        weakref.finalize(tensor, lambda: seen.append(threading.get_ident()))
        storage, managed = StorageWeakRef(tensor.untyped_storage()), table.export(tensor).value
        del tensor
        seen.append(storage.expired())
        managed.delete(with_gil=with_gil)
        seen.append(storage.expired())

    loaded()
    gc.collect()
    gc.disable()
    seen = []
    (thread := threading.Thread(target=work)).start()
    thread.join()
    assert seen == [False, thread.ident, True]


@pytest.mark.skipif(torch.__version__ >= "2.10", reason="from 2.10, torch's own waits too")
@pytest.mark.parametrize("is_last", [True, False])
def test_the_deleter_waits_for_the_gil_only_to_free_the_tensor(table, is_last):
    managed = table.export(tensor := grid()).value
    if is_last:
        del tensor
    probe = threads_library(with_gil=True).deletes_without_the_gil
    assert probe(ctypes.byref(managed), 100 if is_last else 10_000) != is_last


def test_source_stays_resizable(table):
    tensor = grid()
    table.export(tensor).value.delete()
    assert tensor.resize_(1000).numel() == 1000
    assert tensor._version == 1


def test_thousands_of_live_exports(table):
    tensors = [torch.full((2,) * (1 + index % 12), float(index)) for index in range(6000)]
    exports = [table.export(tensor).value for tensor in tensors]
    for tensor, managed in zip(tensors, exports, strict=True):
        back = table.import_(managed).value
        assert same_memory(back, tensor)
        assert (back.shape, back.stride()) == (tensor.shape, tensor.stride())
