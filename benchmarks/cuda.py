"""The slots and the native method on CUDA tensors, against torch's own."""

import torch

import torch_dlpack_ext
from tools import standin

from . import bare_calls, slots
from .conversions import with_methods
from .timing import Row, compare, statement

FLOORS = {"borrow": 7, "export": 3.5, "import": 1.35, "allocate": 1.25, "stream": 2.1}


def run() -> dict[str, list[Row]]:
    ours, peer = slots.addresses()
    tensor, side, other = torch.empty(2, 3, 4, device="cuda"), *map(torch.cuda.Stream, [0, 0])

    def versus(name: str, slot: str) -> Row:
        mine, theirs = (slots.loop_of_rounds(slot, table, tensor.clone) for table in (ours, peer))
        return compare(name, mine, theirs, FLOORS[slot] if standin.is_active() else 1)

    def exchange(name: str, stream: int, floor: float) -> Row:
        call = statement("t.__dlpack__(stream=s)", 2000, t=tensor, s=stream)

        def timer() -> float:
            torch.cuda.synchronize()
            return call()

        return compare(
            name,
            with_methods(True, timer),
            with_methods(False, timer),
            floor if standin.is_active() else 1,
        )

    rows = [versus(name, slot) for slot, name in slots.SLOTS.items()]
    rows.append(versus("stream, the default one", "stream"))
    with torch.cuda.stream(side):
        rows.append(versus("stream, a side one", "stream"))
        rows.append(exchange("`__dlpack__(stream=current)`", side.cuda_stream, 50))
        rows.append(exchange("`__dlpack__(stream=other)`", other.cuda_stream, 20))
    where = "the stand-in, not a GPU" if standin.is_active() else torch.cuda.get_device_name()
    torch_dlpack_ext.install(force=True)
    rows += bare_calls.run_on_cuda(2.8 if standin.is_active() else 1)
    return {f"CUDA tensors on {where}, against torch {torch.__version__}": rows}
