"""Each slot from a C loop, against torch's own table or, before 2.10, tvm-ffi's add-on."""

import ctypes
import functools
import time
from collections.abc import Callable
from pathlib import Path

import torch

import torch_dlpack_ext
from _torch_dlpack_ext.tables import address_of
from tools import cxx
from torch_dlpack_ext.conformance._raw import resident_bytes

from .timing import ROUNDS, Row, Timer, compare

HEADLINE = "2x3x4"
SLOTS = {
    "borrow": "borrow",
    "export": "export and delete",
    "import": "import and release",
    "allocate": "allocate and delete",
}
# Over torch's table, and over tvm-ffi's add-on.
FLOORS = {
    "borrow": (6.3, 1.9),
    "export": (3.5, 1.3),
    "import": (1.55, 1.3),
    "allocate": (2.05, 2.2),
}
HAS_OWN_TABLE = torch.__version__ >= "2.10"
PEER = (
    f"torch {torch.__version__}'s table"
    if HAS_OWN_TABLE
    else f"tvm-ffi's add-on on torch {torch.__version__}"
)


class Subclass(torch.Tensor):
    pass


@functools.cache
def addresses() -> tuple[int, int]:
    """Ours and the peer's."""
    ours = address_of(torch_dlpack_ext.exchange_api())
    torch_dlpack_ext.uninstall()
    # Where torch has no table, this builds and attaches the add-on.
    from tvm_ffi._optional_torch_c_dlpack import load_torch_c_dlpack_extension

    load_torch_c_dlpack_extension()
    peer = address_of(torch_dlpack_ext.exchange_api())
    torch_dlpack_ext.install(force=True)
    assert ours != peer
    return ours, peer


@functools.cache
def loops() -> ctypes.PyDLL:
    return ctypes.PyDLL(str(cxx.shared(Path(__file__).parent / "native/slot_loops.cpp")))


def loop(slot: str, table: int, tensor: torch.Tensor, calls: int = 20_000) -> Timer:
    function = loops()[f"time_{slot}"]
    function.argtypes = (ctypes.c_void_p, ctypes.py_object, ctypes.c_int64)
    function.restype = ctypes.c_double

    def timer() -> float:
        spent = float(function(table, tensor, calls))
        if spent < 0:
            raise RuntimeError(f"the {slot} slot failed")
        return spent

    return timer


def loop_of_rounds(
    slot: str, table: int, make: Callable[[], torch.Tensor], calls: int = 20_000
) -> Timer:
    """Each round has its own tensor, since a rare one's address makes it much slower."""
    timers = iter([loop(slot, table, make(), calls) for _ in range(ROUNDS)])
    return lambda: next(timers)()


def freeing(device: str) -> Row:
    """An export leaves a guard in front of the memory's deleter, which must cost very little."""

    def free(exported: bool) -> Timer:
        def timer() -> float:
            tensors = [torch.empty(2, 3, 4, device=device) for _ in range(2000)]
            # Both sides export as often, so that they leave the heap and the caches alike.
            for tensor in tensors:
                torch_dlpack_ext.to_dlpack(tensor if exported else other)
            start = time.perf_counter_ns()
            tensors.clear()
            return (time.perf_counter_ns() - start) / 2000

        return timer

    other = torch.empty(2, 3, 4, device=device)
    return compare("free a tensor that was once exported", free(True), free(False), 0.87)


def run(device: str) -> dict[str, list[Row]]:
    ours, peer = addresses()
    ones = functools.partial(torch.ones, device=device)
    plain = functools.partial(ones, 2, 3, 4)
    others: dict[str, Callable[[], torch.Tensor]] = {
        "Parameter": lambda: torch.nn.Parameter(plain()),
        "subclass": lambda: plain().as_subclass(Subclass),
        "non-contiguous": lambda: ones(4, 3, 4)[::2].transpose(0, 2),
        "rank 1": lambda: ones(24),
        "rank 8": lambda: ones(2, 1, 2, 1, 2, 1, 3, 1),
    }

    def versus(name: str, slot: str, make: Callable[[], torch.Tensor], floor: float) -> Row:
        timers = loop_of_rounds(slot, ours, make), loop_of_rounds(slot, peer, make)
        return compare(name, *timers, floor)

    headline = [versus(n, s, plain, FLOORS[s][not HAS_OWN_TABLE]) for s, n in SLOTS.items()]

    def floor_of(slot: str, case: str) -> float:
        share = 0.75 if (slot, case) == ("borrow", "non-contiguous") else 0.9
        return share * FLOORS[slot][not HAS_OWN_TABLE]

    cases = [
        versus(f"{slot}, {case}", slot, make, floor_of(slot, case))
        for slot in SLOTS
        for case, make in others.items()
        # The other slots never see the Python type.
        if slot in ("borrow", "export") or type(make()) is torch.Tensor
    ]
    # Equal within the noise of two identical loops.
    alike = {
        "Parameter": others["Parameter"],
        "16M elements": lambda: torch.empty(256, 256, 256, device=device),
    }
    level = [
        compare(
            f"{slot}, {case}",
            loop_of_rounds(slot, ours, make),
            loop_of_rounds(slot, ours, plain),
            0.85,
        )
        for case, make in alike.items()
        for slot in ("borrow", "export")
    ]

    def of_rank(rank: int, slot: str) -> Timer:
        return loop_of_rounds(slot, ours, lambda: ones((1,) * rank), 2000)

    # Linear growth gives a tenth, within the same noise. A borrow copies no extents.
    ranks = [
        compare(name, of_rank(800, slot), of_rank(80, slot), 0.85 if slot == "borrow" else 0.09)
        for slot, name in SLOTS.items()
    ]
    return {
        f"{HEADLINE} float32, against {PEER}": headline,
        f"Other tensors, against {PEER}": cases,
        f"Against our own time for a {HEADLINE} Tensor": level,
        "Against a tensor that was never exported": [freeing(device)],
        "Rank 800, against our own time for rank 80": ranks,
    }


def crowded_exports() -> dict[str, list[Row]]:
    """Each is timed against the peer's beside it, since the two states cannot take turns."""
    ours, peer = addresses()
    # Many sources, so that what an export looks up is not all in one place.
    tensors = [torch.ones(2, 3, 4) for _ in range(200)]

    def exports(table: int) -> Timer:
        timers = [loop("export", table, tensor, 100) for tensor in tensors]
        return lambda: sum(timer() for timer in timers) / len(timers)

    def beside(count: int) -> Row:
        _others = [torch_dlpack_ext.to_dlpack(torch.empty(1)) for _ in range(count)]
        return compare("", exports(ours), exports(peer))

    few, many = beside(1000), beside(1_000_000)
    row = Row("export and delete", many.ours, many.ours * many.speedup / few.speedup, 0.56)
    return {"With a million other tensors exported, against our own time with a thousand": [row]}


def memory_growth(device: str) -> int:
    """Bytes of resident memory gained over ten million round trips."""
    tensor = torch.ones(2, 3, 4, device=device)
    trips = loop("round_trip", addresses()[0], tensor, 1_000_000)
    trips()
    before = resident_bytes()
    for _ in range(10):
        trips()
    return resident_bytes() - before
