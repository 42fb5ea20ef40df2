"""Seeded programs that pass a tensor through DLPack, and report all that they can see.

Run as a script, it prints a line of JSON for the named programs of lifetimes.py and differences.py,
and then one for each seeded program. The environment decides whose table and methods are in use;
nothing here asks.
"""

import gc
import inspect
import io
import json
import os
import random
import signal
import sys
import tempfile
import types
import warnings
import weakref

import numpy as np
import torch
import torch._dynamo  # would otherwise be imported by every forked child that has a mode
import tvm_ffi
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.multiprocessing.reductions import StorageWeakRef

from support import FREE_THREADED, echo, probe_kernels
from support.differences import DIFFERENT, from_dlpack
from support.lifetimes import SAME, Buffer, deaths
from support.special import Subclass, Unwrapping, negated

ACTIONS_PER_PROGRAM = 6


def grid():
    return torch.arange(6.0).reshape(2, 3).clone()


class Doubling(torch.Tensor):
    def __dlpack__(self, **options):
        return (self.as_subclass(torch.Tensor) * 2).__dlpack__(**options)


class Tripling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func.__name__ == "__dlpack__":
            return (args[0].as_subclass(torch.Tensor) * 3).__dlpack__(**(kwargs or {}))
        return super().__torch_function__(func, types, args, kwargs)


def from_buffer(state):
    memory = Buffer(grid().numpy().tobytes())
    state.watched["buffer"] = weakref.ref(memory)
    return torch.frombuffer(memory, dtype=torch.float32)


def with_owner(state):
    tensor = from_buffer(state)
    tensor.owner = Buffer()
    tensor.owner.tensor = tensor
    state.watched["owner"] = weakref.ref(tensor.owner)
    return tensor


def lazy_clone(state):
    state.sibling = grid()
    return torch._lazy_clone(state.sibling)


def memory_mapped(_):
    with tempfile.NamedTemporaryFile() as file:
        torch.save(grid(), file.name)
        return torch.load(file.name, mmap=True, weights_only=True)


def inference(_):
    with torch.inference_mode():
        return grid()


SOURCES = {
    "plain": lambda _: grid(),
    "view": lambda _: torch.arange(24.0).reshape(4, 6)[1:, ::2].t(),
    "batch of one": lambda _: torch.arange(24.0).reshape(4, 6)[:1, :3],
    "one element": lambda _: torch.arange(4.0)[::4],
    "empty": lambda _: torch.ones(4)[2:2],
    "integers": lambda _: torch.arange(6),
    "parameter": lambda _: torch.nn.Parameter(grid()),
    "inference": inference,
    "buffer": from_buffer,
    "buffer with an owner": with_owner,
    "memory-mapped": memory_mapped,
    "lazy clone": lazy_clone,
    "gradient": None,  # see Program.start
    "early gradient": None,
    "subclass": lambda _: grid().as_subclass(Subclass),
    "own __dlpack__": lambda _: grid().as_subclass(Doubling),
    "own __torch_function__": lambda _: grid().as_subclass(Tripling),
    "fake": lambda _: FakeTensorMode().from_tensor(grid()),
    "negated": lambda _: negated(),
    "conjugated": lambda _: torch.tensor([1 + 2j]).conj(),
    "zero tensor": lambda _: torch._efficientzerotensor(3),
    "wrapper": lambda _: Unwrapping(grid()),
    "meta": lambda _: torch.empty(3, device="meta"),
    "sparse": lambda _: torch.eye(2).to_sparse(),
}


def allocated(tensor):
    result = probe_kernels().allocate_like(tensor)
    return result if torch.are_deterministic_algorithms_enabled() else result.zero_()


def introspected(tensor):
    assert "stream" in str(inspect.getfullargspec(torch.Tensor.__dlpack__))
    return np.array(tensor.__dlpack_device__())


ROUTES = {
    "echo": echo,
    "tvm_ffi.from_dlpack": tvm_ffi.from_dlpack,
    "allocator": allocated,
    "from_dlpack": from_dlpack,
    "from_dlpack copy": lambda tensor: from_dlpack(tensor, copy=True),
    "numpy": np.from_dlpack,
    "__dlpack__": lambda tensor: torch.from_dlpack(tensor.__dlpack__()),
    "to_dlpack": lambda tensor: torch.from_dlpack(torch.utils.dlpack.to_dlpack(tensor)),
    "__dlpack_device__": introspected,
}
if torch.__version__ < "2.9":
    del ROUTES["from_dlpack copy"]
if torch.__version__ < "2.10":
    del ROUTES["allocator"]  # stock torch has none


def saved_and_loaded(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


def write_to_lazy_clone(state):
    return torch._lazy_clone(state.result).add_(1).tolist()


ACTIONS = {
    "write source": lambda state: state.source.detach().add_(1) is None,
    "write result": lambda state: state.result.mul_(2) is None,
    "source.data = result": lambda state: setattr(state.source, "data", state.result),
    "source.kept = result": lambda state: setattr(state.source, "kept", state.result),
    "transpose source": lambda state: state.source.t_() is None,
    "drop source": lambda state: setattr(state, "source", None),
    "lazy clone of result": write_to_lazy_clone,
    "save and load": lambda state: saved_and_loaded(state.result).tolist(),
    "storage size": lambda state: state.result.untyped_storage().nbytes(),
    "resizable": lambda state: state.result.untyped_storage().resizable(),
    "backward": lambda state: state.backward(),
    "round trip": lambda state: setattr(state, "result", echo(state.result)),
}


def programs(seed):
    """Each action follows each pair of source and route once."""
    generator = random.Random(seed)
    for source in SOURCES:
        for route in ROUTES:
            actions = generator.sample(list(ACTIONS), len(ACTIONS))
            for index, first in enumerate(range(0, len(actions), ACTIONS_PER_PROGRAM)):
                # On stock torch this step frees the memory, so nothing may write after it.
                chosen = actions[first : first + ACTIONS_PER_PROGRAM]
                chosen.sort(key=lambda name: name == "source.data = result")
                yield {
                    "source": source,
                    "route": route,
                    "deterministic": index == 0,
                    "actions": chosen,
                }


def as_array(value):
    """Values, strides in elements, and address. Memory that may be missing is not read."""
    if isinstance(value, tvm_ffi.Tensor):
        value = np.from_dlpack(value) if value.data_ptr() >= 4096 else None
    if isinstance(value, np.ndarray):
        return value.tolist(), [s // value.itemsize for s in value.strides], value.ctypes.data
    if value is None or isinstance(value, FakeTensor) or value.is_meta or value.is_sparse:
        return None, None, None
    with torch._C.DisableTorchFunctionSubclass():
        if type(value) is Unwrapping:
            return value.inner.tolist(), value.stride(), None
        # data_ptr() would materialise a lazy clone.
        address = torch._C._data_address(value) + value.storage_offset() * value.itemsize
        address = address if value.numel() else None
        return value.detach().clone().tolist(), value.stride(), address


class Program(types.SimpleNamespace):
    source = result = sibling = leaf = None

    def start(self, source, route):
        if source == "early gradient":
            pending = [grid()]
            self.result = ROUTES[route](pending[0])
            self.leaf = grid().requires_grad_()
            self.leaf.register_hook(lambda _: pending.pop() if pending else None)
            self.backward()
            self.backward()
            return
        if source != "gradient":
            self.source = SOURCES[source](self)
            self.watch_storage()
            self.result = ROUTES[route](self.source)
            return

        def keep(gradient):
            handle.remove()
            self.result = ROUTES[route](gradient)

        self.leaf = grid().requires_grad_()
        handle = self.leaf.register_hook(keep)
        self.backward()

    def watch_storage(self):
        if type(self.source) is torch.Tensor and not self.source.is_sparse:
            storage = StorageWeakRef(self.source.untyped_storage())
            self.watched["storage"] = lambda: None if storage.expired() else True

    def backward(self):
        if self.leaf is not None:
            (self.leaf * 3).sum().backward()
            return self.leaf.grad.tolist()

    def facts(self, step):
        """What `step` gives, and the state after it."""
        facts = {}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                answer = repr(step())
                facts.update(error=None, answer=answer)
            except Exception as error:
                facts["error"] = [kind.__name__ for kind in type(error).__mro__]
        facts["warnings"] = sorted({warning.category.__name__ for warning in caught})
        yield facts
        if isinstance(self.source, FakeTensor):
            return  # the result has no memory, or whatever memory NumPy found
        values, _, address = as_array(self.source)
        yield {"source": repr(values), "sibling": repr(as_array(self.sibling)[0])}
        if type(self.source) is torch.Tensor and self.sibling is not None:
            yield {"lazy": torch._C._is_cow_tensor(self.source)}
        values, strides, other = as_array(self.result)
        yield {
            "type": type(self.result).__name__,
            "result": repr(values),
            "strides": strides,
            "aliases": bool(address) and address == other,
        }

    def freed(self):
        self.source = self.result = self.sibling = None
        gc.collect()  # torch.save leaves garbage that holds the storage until now
        gc.collect()
        return {f"freed {name}": alive() is None for name, alive in self.watched.items()}


def run(source, route, deterministic, actions):
    """Yields the step's name and some facts, as soon as they are known: stock torch may crash."""
    torch.use_deterministic_algorithms(deterministic)
    state = Program(watched={})
    for facts in state.facts(lambda: state.start(source, route)):
        yield "start", facts
    if state.result is not None and source != "fake":
        for name in actions:
            for facts in state.facts(lambda name=name: ACTIONS[name](state)):
                yield name, facts
    yield "end", state.freed()


def run_in_child(steps):
    with tempfile.TemporaryFile("w+", buffering=1) as results:
        if (child := os.fork()) == 0:
            try:
                signal.signal(signal.SIGSEGV, signal.SIG_DFL)  # tvm-ffi's handler can hang
                signal.alarm(60)
                for step, facts in steps:
                    for name, value in facts.items():
                        print(json.dumps([step, name, value]), file=results)
                os._exit(0)
            finally:
                os._exit(1)
        code = os.waitpid(child, 0)[1]
        results.seek(0)
        return [["start", "crash", code], *map(json.loads, results)]


def answer_of(function):
    yield "end", {"answer": function()}


def main(seed, step):
    if not os.environ.get("TORCH_DLPACK_EXT_DISABLE"):
        import torch_dlpack_ext

        assert torch_dlpack_ext.status().active and torch_dlpack_ext.status().protocol
    else:
        assert "torch_dlpack_ext" not in sys.modules
    torch.set_num_threads(1)
    # First uses import modules, which the children would each do again.
    torch.use_deterministic_algorithms(False)
    SOURCES["fake"](None)
    memory_mapped(None)
    probe_kernels()
    sys.stdout.reconfigure(line_buffering=True)
    gc.freeze()
    named = {name: entry[0] for name, entry in DIFFERENT.items() if torch.__version__ >= entry[2]}
    if FREE_THREADED:
        del named["Deleter"]  # there is no GIL to wait for
    named |= SAME | {"deaths": lambda: deaths(seed)}
    print(json.dumps({name: run_in_child(answer_of(each)) for name, each in named.items()}))
    for program in list(programs(seed))[::step]:
        print(json.dumps([program, run_in_child(run(**program))]))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
