"""Eight threads exchange tensors, with threads coming and going and forks in between.

Usage: soak.py SECONDS. Fails on a wrong value, a stuck child or, from 20 s on, memory growth.
"""

import concurrent.futures
import ctypes
import multiprocessing
import sys
import time
import warnings

import torch

import torch_dlpack_ext
from support import threads_library
from torch_dlpack_ext.conformance._raw import Table, resident_bytes

GROWTH_LIMIT = 4 << 20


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


def main(seconds):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", DeprecationWarning)
    soak = threads_library(with_gil=False).soak
    soak.argtypes = (ctypes.c_void_p, ctypes.py_object, ctypes.c_int, ctypes.c_uint)
    soak.restype = ctypes.c_long
    table, tensors = ctypes.addressof(Table.of(torch.Tensor)), fresh_tensors()
    steps, memory, end = 0, [], time.monotonic() + seconds
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        while time.monotonic() < end:
            running = pool.submit(soak, table, tensors, 400, 8 * len(memory))
            time.sleep(0.1)
            tensors[:] = fresh_tensors()
            fork_and_convert()
            assert running.result() > 0, "a slot failed or a value was wrong"
            steps += running.result()
            memory.append(resident_bytes())
    growth = memory[-1] - memory[len(memory) // 4]
    print(f"{steps} steps, {len(memory)} forks; memory grew {growth} bytes after the first quarter")
    assert seconds < 20 or growth < GROWTH_LIMIT


if __name__ == "__main__":
    main(float(sys.argv[1]))
