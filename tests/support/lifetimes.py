"""Programs that report when each object dies, and on which thread. programs.py runs them."""

import ctypes
import gc
import random
import threading
import weakref

import numpy as np
import torch
import tvm_ffi
from torch.multiprocessing.reductions import StorageWeakRef

from support import echo, probe_kernels

TENSORS = 400


class Buffer(bytearray):
    """Can be weakly referenced."""


def on_a_worker(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()), name="worker")
    thread.start()
    thread.join()
    return results[0]


EXPORTS = [
    np.from_dlpack,
    torch.from_dlpack,
    tvm_ffi.from_dlpack,
    echo,
    lambda tensor: tensor.__dlpack__(),
    lambda tensor: torch.utils.dlpack.to_dlpack(tensor),
    lambda tensor: np.from_dlpack(tensor[1:]),
    lambda tensor: echo(echo(tensor)),
    lambda tensor: torch.from_dlpack(tensor).detach().view(torch.int32),
]


def deaths(seed):
    """Hundreds of exports live, while a seeded order drops them and their sources."""

    def watch(value, name):
        weakref.finalize(value, lambda: died.append([name, threading.current_thread().name]))
        return value

    def make(number):
        if generator.random() < 0.3:
            tensor = torch.frombuffer(watch(Buffer(16), f"memory {number}"), dtype=torch.float32)
        else:
            tensor = torch.ones(4)
        storages[f"storage {number}"] = StorageWeakRef(tensor.untyped_storage())
        if generator.random() < 0.5:
            tensor.attribute = watch(Buffer(), f"attribute {number}")
        if generator.random() < 0.5:
            watch(tensor, f"tensor {number}")
        references[f"reference {number}"] = weakref.ref(tensor)
        exports = [generator.choice(EXPORTS)(tensor) for _ in range(generator.randint(1, 3))]
        if generator.random() < 0.1:
            tensor.cycle = generator.choice([tensor, exports[0]])
        return [tensor, *exports]

    gc.disable()
    generator, died, storages, references, log = random.Random(seed), [], {}, {}, []
    owners = [each for number in range(TENSORS) for each in make(number)]
    generator.shuffle(owners)
    while owners:
        drop = lambda: owners.pop() is None  # noqa: E731
        on_a_worker(drop) if generator.random() < 0.3 else drop()
        if generator.random() < 0.01 or not owners:
            gc.collect()
        gone = [name for name, storage in storages.items() if storage.expired()]
        gone += [name for name, reference in references.items() if reference() is None]
        for name in gone:
            (storages if name in storages else references).pop(name)
        log.append([sorted(died), gone])
        died.clear()
    assert sum(len(gone) for _, gone in log) > TENSORS
    return log


def cache_by_id():
    cache = {}
    for number in range(100):
        tensor = torch.full((2,), number)
        cache[id(tensor)] = np.from_dlpack(tensor)
        del tensor
    return sorted(int(array[0]) for array in cache.values())


def table_of_pointers():
    parts = [torch.full((10 << 20,), number, dtype=torch.int32) for number in range(2)]
    table = torch.tensor([part.data_ptr() for part in parts])
    table.parts = parts
    exported = np.from_dlpack(table)
    del table, parts
    gc.collect()
    return [ctypes.c_int32.from_address(int(address)).value for address in exported]


def pooled_outputs():
    if torch.__version__ < "2.10":
        return "stock torch has no allocator"
    results = [probe_kernels().pooled(torch.ones(2)).fill_(number) for number in range(3)]
    values, first = [each.tolist() for each in results], results.pop(0).data_ptr()
    return values, probe_kernels().pooled(torch.ones(2)).data_ptr() == first


def freed_on_a_worker():
    def work():
        x = torch.ones(4)
        storage, y = StorageWeakRef(x.untyped_storage()), torch.from_dlpack(x)
        del y, x
        return storage.expired()

    return on_a_worker(work)


def write_beside_a_saved_part():
    cache, leaf = torch.ones(2, 3), torch.ones(3, requires_grad=True)
    loss = (leaf * torch.from_dlpack(echo(cache[0]))).sum()
    cache[1] = 5
    loss.backward()
    return leaf.grad.tolist()


def work_for_the_collector():
    return [type(each).__module__ for each in gc.callbacks]


SAME = {
    each.__name__: each
    for each in (
        cache_by_id,
        table_of_pointers,
        pooled_outputs,
        freed_on_a_worker,
        write_beside_a_saved_part,
        work_for_the_collector,
    )
}
