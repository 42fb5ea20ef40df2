"""Eight threads exchange tensors, with threads coming and going and forks in between.

Usage: soak.py SECONDS [--leak]. Fails on a wrong value, a stuck child or memory that stays in use.
--leak plants a leak, to show that.
"""

import concurrent.futures
import ctypes
import gc
import multiprocessing
import sys
import time
import warnings

import torch

import torch_dlpack_ext
from support import threads_library
from torch_dlpack_ext.conformance._raw import Table

GROWTH_LIMIT = 256 << 10
# With these, the planted leak is several times the limit on any machine.
WARM_UP_ROUNDS, LEAST_STEPS = 2, 50_000


class MallocStatistics(ctypes.Structure):
    """glibc's mallinfo2. Unlike resident memory, it leaves out what has been freed."""

    _fields_ = [(name, ctypes.c_size_t) for name in (*"abcd", "mapped", *"ef", "in_use", *"gh")]


def bytes_in_use():
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = MallocStatistics
    gc.collect()
    statistics = mallinfo2()
    return statistics.in_use + statistics.mapped


def leaking(table):
    library, copy = threads_library(with_gil=False), Table.from_buffer_copy(table)
    ctypes.pointer(Table.in_dll(library, "sound_table"))[0] = table
    copy.allocate_slot = ctypes.cast(library.allocate_and_leak, ctypes.c_void_p)
    return copy


def fresh_tensors():
    return [torch.ones(2, 3), torch.ones((1,) * 12), torch.from_numpy(torch.ones(4).numpy())]


def convert():
    results = [torch_dlpack_ext.from_dlpack(tensor) for tensor in fresh_tensors() * 100]
    assert all(result.min() == 1 for result in results)


def fork_and_convert():
    child = multiprocessing.get_context("fork").Process(target=convert)
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0, "the forked child failed or hung"


def main(seconds, table):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", DeprecationWarning)
    soak = threads_library(with_gil=False).soak
    soak.argtypes = (ctypes.c_void_p, ctypes.py_object, ctypes.c_int, ctypes.c_uint)
    soak.restype = ctypes.c_long
    tensors, steps, memory, end = fresh_tensors(), [], [], time.monotonic() + seconds
    gc.freeze()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        while time.monotonic() < end or sum(steps[WARM_UP_ROUNDS:]) < LEAST_STEPS:
            running = pool.submit(soak, ctypes.addressof(table), tensors, 400, 8 * len(steps))
            time.sleep(0.1)
            tensors[:] = fresh_tensors()
            fork_and_convert()
            assert running.result() > 0, "a slot failed or a value was wrong"
            steps.append(running.result())
            memory.append(bytes_in_use())
    growth = memory[-1] - memory[WARM_UP_ROUNDS - 1]
    print(f"{sum(steps)} steps, {len(steps)} forks; memory grew {growth} bytes after the warm-up")
    assert growth < GROWTH_LIMIT, "memory leaks"


if __name__ == "__main__":
    ours = Table.of(torch.Tensor)
    main(float(sys.argv[1]), leaking(ours) if "--leak" in sys.argv else ours)
