"""An export, and so a round trip, keeps its Python tensor and all that hangs on that."""

import ctypes
import gc
import weakref

import numpy as np
import pytest
import torch
import tvm_ffi

from support import echo, run_python

pytestmark = pytest.mark.contract


class Buffer(bytearray):
    """Can be weakly referenced."""


def on_buffer():
    memory = Buffer(24)
    return torch.frombuffer(memory, dtype=torch.float32), weakref.ref(memory)


class Slotted(torch.Tensor):
    __slots__ = ("owner",)


def as_attribute(tensor, owner):
    tensor.owner = owner
    return tensor


def in_a_cycle(tensor, owner):
    owner.callback = lambda: tensor
    return as_attribute(tensor, owner)


def by_finalizer(tensor, owner):
    weakref.finalize(tensor, len, owner)
    return tensor


HANGS = {
    "attribute": as_attribute,
    "attribute that refers back": in_a_cycle,
    "slot": lambda tensor, owner: as_attribute(torch.Tensor._make_subclass(Slotted, tensor), owner),
    "finalizer": by_finalizer,
    "on the base of a view": lambda tensor, owner: as_attribute(tensor, owner)[1:],
}


def test_an_owner_that_is_hung_after_the_export_is_kept():
    tensor = on_buffer()[0]
    _exported = tvm_ffi.from_dlpack(tensor)
    gc.collect()
    alive = weakref.ref(as_attribute(tensor, Buffer()).owner)
    del tensor
    gc.collect()
    assert alive() is not None


@pytest.mark.parametrize("hang", HANGS)
def test_any_alias_of_the_result_keeps_the_owner(hang):
    owner = Buffer()
    alive, result = weakref.ref(owner), echo(HANGS[hang](on_buffer()[0], owner)).detach()
    del owner
    gc.collect()
    assert alive() is not None
    del result
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    "trip",
    [
        "ours.from_dlpack(np.from_dlpack(tensor))",
        "torch.from_dlpack(ours.to_dlpack(tensor, versioned=False))",
        "ours.from_dlpack(torch._C._to_dlpack(tensor))",
        "ours.from_dlpack(tensor)",
    ],
)
def test_a_long_chain_is_freed_on_a_small_stack(trip):
    run_python(f"""
        import threading, weakref, numpy as np, torch, torch_dlpack_ext as ours
        def work():
            tensor = ours.from_dlpack(array := np.ones(2))
            first.append(weakref.ref(array))
            for _ in range(50_000):
                tensor = {trip}
        first = []
        threading.stack_size(1 << 20)
        (thread := threading.Thread(target=work)).start()
        thread.join()
        assert first[0]() is None
    """)


class Lease:
    def __init__(self, give_back):
        self.give_back = give_back

    def __del__(self):
        self.give_back()


def watched(give_back):
    weakref.finalize(token := Buffer(), give_back)
    return token


LEASES = {
    "finalizer": weakref.finalize,
    "__del__": lambda tensor, give_back: as_attribute(tensor, Lease(give_back)),
    "nested": lambda tensor, give_back: as_attribute(tensor, {"leases": [Lease(give_back)]}),
    "an attribute's finalizer": lambda tensor, give_back: as_attribute(tensor, watched(give_back)),
}


@pytest.mark.parametrize("lease", LEASES)
@pytest.mark.parametrize("export", [np.from_dlpack, torch.from_dlpack, echo])
@pytest.mark.parametrize("part", [slice(None), slice(2)], ids=["whole", "part"])
def test_a_pool_does_not_get_back_memory_that_is_exported(lease, export, part):
    def take(value):
        block = free.pop() if free else torch.empty(4)
        tensor = block[part].fill_(value)
        LEASES[lease](tensor, lambda: free.append(block))
        return tensor

    free = []
    kept = [export(take(value)) for value in range(40)]
    gc.collect()
    take(-1)
    assert [float(each[0]) for each in kept] == list(range(40))
    del kept
    assert len(free) == 41


@pytest.mark.parametrize("lease", LEASES)
def test_a_chain_of_round_trips_keeps_a_leased_source(lease):
    returned, tensor = [], torch.ones(2)
    LEASES[lease](tensor, lambda: returned.append(True))
    for _ in range(4):
        tensor = echo(tensor)
    assert not returned
    del tensor
    assert returned


def test_an_extensions_object_on_the_source_is_kept():
    destructor = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    make = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, destructor)
    freed, tensor = [], torch.ones(2)
    callback = destructor(freed.append)
    tensor.lease = make(("PyCapsule_New", ctypes.pythonapi))(1, None, callback)
    array = np.from_dlpack(tensor)
    del tensor
    gc.collect()
    assert not freed
    del array
    assert freed


def test_a_round_trip_of_foreign_memory_works_during_shutdown():
    result = run_python("""
        import os, numpy as np, torch, torch_dlpack_ext as ours
        class Late:
            def __del__(self, write=os.write, trip=ours.from_dlpack):
                write(1, b"%a" % trip(self.tensor).tolist())
        late = Late()
        late.tensor = torch.from_numpy(np.ones(2))
    """)
    assert result.stdout == "[1.0, 1.0]"
