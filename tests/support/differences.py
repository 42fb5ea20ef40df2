"""A program for each listed difference from stock torch that the seeded ones do not meet.

Each is named after its row in the manual. programs.py runs them.
"""

import ctypes
import importlib
import os
import weakref

import numpy as np
import torch

from support import threads_library


def structs():
    """On the stock side, this import attaches nothing."""
    return importlib.import_module("torch_dlpack_ext.conformance._raw")


def from_dlpack(source, **options):
    """What a user gets by changing one import."""
    package = "torch" if os.environ.get("TORCH_DLPACK_EXT_DISABLE") else "torch_dlpack_ext"
    return importlib.import_module(package).from_dlpack(source, **options)


def moved_storage():
    alive = weakref.ref(owner := np.ones(4))
    _export = np.from_dlpack(tensor := torch.from_numpy(owner))
    del owner
    tensor.share_memory_()
    return alive() is not None


def version_counter():
    from_dlpack(source := torch.ones(2)).add_(1)
    return source._version


def read_only_memory():
    array = np.zeros(2)
    (locked := array.view()).flags.writeable = False
    from_dlpack(locked).add_(1)
    return array.tolist()


def copied_flag():
    return structs().open_capsule(torch.ones(2).__dlpack__(max_version=(1, 0), copy=True))[1]


def malformed_input():
    return from_dlpack(np.arange(2)[::-1]).tolist()


def misaligned_data():
    return from_dlpack(np.arange(5.0)[1:].view("c16")).data_ptr() % 16


def function_modes():
    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func.__name__)
            return func(*args, **kwargs or {})

    seen, tensor = [], torch.ones(2)
    with Mode():
        from_dlpack(tensor)
    return "__dlpack__" in seen


def deleter():
    tensor = torch.ones(2)
    _view, managed = tensor[1:], structs().Table.of(torch.Tensor).export(tensor).value
    return threads_library(with_gil=True).deletes_without_the_gil(ctypes.byref(managed), 300)


def own_allocations():
    table = structs().Table.of(torch.Tensor)
    return (
        table.import_(table.allocate(structs().DLTensor.make((2,))).value)
        .value.untyped_storage()
        .resizable()
    )


# With what it gives with us, and the first torch on which it can run.
DIFFERENT = {
    "Moved storage": (moved_storage, True, "2.4"),
    "Version counter": (version_counter, 1, "2.4"),
    "Read-only memory": (read_only_memory, [0, 0], "2.4"),
    "Copies by `__dlpack__`": (copied_flag, 2, "2.9"),
    "Malformed input": (malformed_input, [1, 0], "2.4"),
    "Misaligned data": (misaligned_data, 0, "2.4"),
    "Function modes": (function_modes, False, "2.4"),
    "Deleter": (deleter, 0, "2.10"),
    "Own allocations": (own_allocations, True, "2.10"),
}
