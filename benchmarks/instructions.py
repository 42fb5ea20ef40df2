"""Counts each slot's instructions with callgrind, which gives the same figure on every run.

`python -m benchmarks.instructions [LIBRARY]` also counts another build of the library for the same
torch, and fails where a slot has lost more than 5% against it.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

CALLS = 20_000
SLOTS = ("borrow", "export", "import", "allocate", "stream", "round_trip")
MOST_LOST = 1.05


def _run_slots(libraries: list[str]) -> None:
    import torch

    from _torch_dlpack_ext import library, store

    from . import slots

    torch.set_num_threads(1)
    tensor = torch.ones(2, 3, 4)
    natives = [library.obtain(), *(store.load_unchecked(Path(path)) for path in libraries)]
    loops = [
        slots.loop(s, native.table_address, tensor, CALLS) for native in natives for s in SLOTS
    ]
    slots.loops().start_counting()
    for loop in loops:
        loop()
        slots.loops().write_count()


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.instructions", description=__doc__)
    parser.add_argument("libraries", nargs="*")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.inside:
        _run_slots(arguments.libraries)
        return 0
    with tempfile.TemporaryDirectory() as folder:
        options = [f"--callgrind-out-file={folder}/out", "--quiet", "--instr-atstart=no"]
        command = [sys.executable, "-m", __spec__.name, "--inside", *arguments.libraries]
        subprocess.run(["valgrind", "--tool=callgrind", *options, *command], check=True)
        dumps = sorted(Path(folder).glob("out.*"), key=lambda path: int(path.suffix[1:]))
        counts = [int(re.findall(r"totals: (\d+)", d.read_text())[0]) / CALLS for d in dumps]
    rows = {slot: counts[index :: len(SLOTS)] for index, slot in enumerate(SLOTS)}
    for slot, (ours, *others) in rows.items():
        print(f"{slot:11}{ours:6.0f}", *(f"against {n:.0f}: {ours / n - 1:+.1%}" for n in others))
    return any(ours > MOST_LOST * other for ours, *others in rows.values() for other in others)


if __name__ == "__main__":
    sys.exit(main())
