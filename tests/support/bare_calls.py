"""Calls tvm-ffi functions in many ways, and prints as JSON all that a program could notice.

The same run on stock torch must print the same.
"""

import collections
import ctypes
import enum
import gc
import json
import os
import random
import sys
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import tvm_ffi
from torch.multiprocessing.reductions import StorageWeakRef

from support import SANITIZED, probe_kernels

PROBES = probe_kernels()
DEVICE = os.environ.get("BARE_CALLS_DEVICE", "cpu")
STREAMS = {}
ECHO, NOTHING, ARRAY = map(tvm_ffi.get_global_func, ("testing.echo", "testing.nop", "ffi.Array"))
Pair = collections.namedtuple("Pair", "left right")
Mode = enum.IntEnum("Mode", "SLOW FAST")
X = torch.arange(6.0).reshape(2, 3).to(DEVICE)


def of_class(base, *value, **attributes):
    return type("Own", (base,), attributes)(*value)


def tensor_of_class(**attributes):
    return X.as_subclass(type("Own", (torch.Tensor,), attributes))


def nested(depth):
    return [nested(depth - 1)] if depth else X


# We make the calls with these ourselves.
TAKEN = [
    *(X, X.t()[1:], X[0, 0], X[:0], X[:1, :1], X.reshape(1, 1, 2, 1, 3, 1, 1), torch.ones(2)),
    *(torch.nn.Parameter(X), tensor_of_class(), X.view(torch.bfloat16), X.view(torch.complex32)),
    *(None, True, False, 0, -(2**63), 2**63 - 1, Mode.FAST, of_class(int, 5)),
    *(0.25, -0.0, float("inf"), of_class(float, 1.5)),
    *("", "7 bytes", "8 bytes.", "with \0 and \u00e9" * 9),
    *(torch.bfloat16, torch.bool, tvm_ffi.dtype("float32x4"), tvm_ffi.device("cuda", 1)),
    *(tvm_ffi.Shape([2, 3]), tvm_ffi.convert([1, "a"]), tvm_ffi.convert({"a": 1}), ECHO),
    *(tvm_ffi.from_dlpack(np.ones(2)), tvm_ffi.convert([X]), ARRAY(X, 1)),
    *([], (), [X, None, [1, (2.0, "a")]], Pair(X, 3), of_class(tuple, [1]), [*range(1000)]),
]
OTHERS = [
    *(2**63, -(2**63) - 1, "\ud800", torch.qint8, torch.complex64, torch.device("cpu"), 1j),
    *(b"bytes", bytearray(b"a"), {"a": X}, {1}, np.ones(2), np.int32(1), np.float32(1)),
    *(np.bool_(True), np.dtype("int8"), ctypes.c_void_p(8), len, range(3), ValueError("a value")),
    *(of_class(str, "own"), of_class(list, [1]), [X, b"a"], [2**70], nested(40), torch.Size([2])),
    np.float64(2),  # taken only where NumPy's scalars have no __dlpack__
    of_class(int, 5, __tvm_ffi_object__=lambda _: ECHO),
    of_class(int, 5, __tvm_ffi_int__=lambda _: 6),
    of_class(int, 5, __index__=lambda _: 6, __int__=lambda _: 7),
    of_class(float, 5, __float__=lambda _: 6.0),
    of_class(float, 5, __cuda_stream__=lambda _: (0, 8)),
    of_class(tuple, [1, 2], __iter__=lambda _: iter([3]), __len__=lambda _: 1),
    of_class(tuple, [1], __tvm_ffi_value__=lambda _: 3),
    tensor_of_class(__tvm_ffi_object__=lambda _: ECHO),
]


def describe(value):
    name = type(value).__name__
    if isinstance(value, torch.Tensor):
        start = value.data_ptr() - X.data_ptr() if value.is_set_to(X) else None
        return name, value.shape, value.stride(), str(value.dtype), str(value.device), start
    if isinstance(value, tvm_ffi.Tensor):
        data = ctypes.c_uint64.from_address(value.__chandle__() + 24).value
        start = data - X.data_ptr() if data - X.data_ptr() in range(X.nbytes) else bool(data)
        return name, value.shape, value.strides, str(value.dtype), str(value.device), start
    if isinstance(value, tvm_ffi.Map):
        return name, [describe(item) for item in value.items()]
    if isinstance(value, tvm_ffi.Array | tuple | list):
        return name, [describe(item) for item in value]
    return name, "" if " at 0x" in repr(value) or "Function" in name else ascii(value)


def outcome(function, *arguments, **keywords):
    try:
        return describe(function(*arguments, **keywords))
    except BaseException as error:
        stack = traceback.extract_tb(error.__traceback__)
        # Only a build with debug information shows our inlined functions.
        frames = [it.name for it in stack if not (SANITIZED and "csrc/table" in it.filename)]
        return "raises", type(error).__name__, ascii(str(error)), frames


def calling_back(callback):
    tvm_ffi.register_global_func("test.callback", callback, override=True)
    return PROBES.call_back


def seen_by_kernel(*arguments):
    """The values, the stream and the allocator that a kernel gets, and what is left afterwards."""

    def state():
        stream = tvm_ffi.get_raw_stream(tvm_ffi.device("cuda", X.device.index or 0))
        return STREAMS.get(stream, stream), PROBES.allocator() != 0

    seen = []
    kernel = calling_back(lambda *values: seen.append((describe(values), state())))
    return outcome(kernel, *arguments), seen, state()


def arguments():
    for value in TAKEN + OTHERS:
        yield seen_by_kernel(value), seen_by_kernel(X, value), outcome(ECHO, value)
    choose = random.Random(0)
    for count in [*range(12)] * 8 + [56, 57, 300]:
        yield seen_by_kernel(*choose.choices(TAKEN + OTHERS[: count % 3 * 20], k=count))
    for bits in (64, 32):
        yield ECHO(tvm_ffi.dtype.from_dlpack_data_type((3, bits, 1))).bits
    yield outcome(NOTHING, text := "\u6587" * len(TAKEN)), sys.getsizeof(text)
    yield outcome(NOTHING, X, name=1), outcome(ECHO, X, **{})


def results():
    for value in TAKEN + OTHERS:
        kernel = calling_back(lambda *_, value=value: value)
        yield outcome(kernel), outcome(kernel, X), outcome(kernel, ARRAY(X))
    yield outcome(PROBES.allocate_like, X), outcome(PROBES.allocate_like, tvm_ffi.from_dlpack(X))
    # An array remembers whose tensors it holds, also for a later call.
    yield outcome(tvm_ffi.get_global_func("ffi.ArrayGetItem"), ECHO([X]), 0)


def errors():
    for kind in ("ValueError", "IndexError", "MemoryError", "KeyboardInterrupt", "Unheard"):
        yield outcome(PROBES.fail, X, kind)
    yield outcome(PROBES.fail, 1, 2), outcome(PROBES.fail), outcome(PROBES.allocate_like, None)
    for error in (KeyError("key"), of_class(Exception, "own")):

        def fail(*_, error=error):
            raise error

        yield outcome(calling_back(fail), X), seen_by_kernel()
    yield outcome(tvm_ffi.Function.__call__, None), outcome(tvm_ffi.Function.__call__)


def subclasses():
    def calls_base(self, *values):
        return "wrapped", tvm_ffi.Function.__call__(self, *values)

    for attributes in ({}, {"__call__": calls_base}, {"release_gil": property(lambda _: False)}):
        function = of_class(tvm_ffi.Function, **attributes)
        function.__move_handle_from__(PROBES.get_function("holds_gil"))
        yield outcome(function, X)
    for PROBES.holds_gil.release_gil in (False, True):
        yield outcome(PROBES.holds_gil, X)


def callbacks():
    def recurse(tensor, depth):
        return kernel(tensor, depth - 1) if depth else PROBES.allocate_like(X)

    kernel = calling_back(recurse)
    yield outcome(kernel, X, 20)
    changing = [X, X]
    yield outcome(calling_back(lambda values: changing.clear() or values), changing)


def threads():
    def work(number):
        own = torch.full((3,), number)
        sums = {torch.from_dlpack(ECHO([own, number])[0]).sum().item() for _ in range(300)}
        return [*sums], outcome(PROBES.fail, own, "ValueError")[:3], PROBES.allocator()

    with ThreadPoolExecutor(4) as pool:
        yield from pool.map(work, range(8))


def lifetimes():
    def fate(use):
        """Whether the tensor, its attribute and its memory live, before and after `kept` ends."""
        tensor = torch.empty(1, 2, 1, 2, device=DEVICE)
        tensor.owner = set()
        watched = weakref.ref(tensor), weakref.ref(tensor.owner)
        storage = StorageWeakRef(tensor.untyped_storage())
        kept = use(tensor)
        del tensor
        for _ in range(2):
            yield [each() is not None for each in watched], storage.expired()
            NOTHING(X, X)
            kept = None
        assert kept is None

    def keep(tensor, others):
        PROBES.keep(tensor, others)
        return PROBES.take_kept()

    gc.disable()
    yield from fate(NOTHING)
    yield from fate(ECHO)
    yield from fate(lambda tensor: ECHO([[tensor]]))
    yield from fate(lambda tensor: keep(tensor, []))
    yield from fate(lambda tensor: keep(X, [tensor]))
    yield from fate(lambda tensor: outcome(PROBES.fail, tensor, "ValueError"))
    yield from fate(lambda tensor: outcome(NOTHING, tensor, [tensor], "\ud800"))
    before = [sys.getrefcount(value) for value in TAKEN[:11]]
    for _ in range(100):
        NOTHING(*TAKEN)
    yield before == [sys.getrefcount(value) for value in TAKEN[:11]]
    gc.enable()


def streams():
    if DEVICE == "cpu":
        return
    other = torch.empty(1, device=f"cuda:{torch.cuda.device_count() - 1}")
    cpu, first, second = torch.ones(1), *map(torch.cuda.Stream, (X.device, other.device))
    STREAMS.update({first.cuda_stream: "first", second.cuda_stream: "second"})
    with torch.cuda.stream(first), torch.cuda.stream(second):
        array = ECHO([X])
        for values in ([X], [cpu], [cpu, X], [other, X], [X, other], [[cpu, (X,)]], [array]):
            yield seen_by_kernel(*values)
        yield STREAMS.get(PROBES.stream_of(other)), outcome(PROBES.fail, X, "ValueError")
        with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", 0), 64):
            yield seen_by_kernel(X), seen_by_kernel(cpu), seen_by_kernel(tvm_ffi.from_dlpack(X))


if __name__ == "__main__":
    NOTHING(X)  # the first call may be tvm-ffi's own
    parts = (arguments, results, errors, subclasses, callbacks, threads, lifetimes, streams)
    print(json.dumps({part.__name__: [*part()] for part in parts}))
