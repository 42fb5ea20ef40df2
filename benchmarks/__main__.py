"""Prints the benchmarks as Markdown, and exits with 1 where one falls below its floor."""

import argparse
import sys
from pathlib import Path

import torch

from . import (
    acceleration,
    bare_calls,
    chart,
    conversions,
    cuda,
    kit,
    library,
    operators,
    results,
    shapes,
    slots,
    startup,
    training,
    ways,
)
from .timing import Row, describe_python, table

SUITES = ("calls", "slots", "conversions", "kit", "shapes", "results", "startup")
# Each of these needs another environment; see the Makefile.
OTHERS = ("operators", "accelerate", "training", "libraries", "cuda", "triton")
FLAT_BYTES = 1 << 20


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=(*SUITES, *OTHERS), default=SUITES)
    parser.add_argument("--device", default="cpu", help="for the slots")
    parser.add_argument("--chart", type=Path, help="where `operators` draws its chart")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    verdicts: list[bool] = []

    def show(tables: dict[str, list[Row]]) -> None:
        for title, rows in tables.items():
            print(table(title, rows), flush=True)
            verdicts.extend(row.met for row in rows)

    def say(sentence: str, is_met: bool) -> None:
        print(sentence + ("" if is_met else " **missed**"), end="\n\n", flush=True)
        verdicts.append(is_met)

    print(describe_python(), end="\n\n")
    if "calls" in arguments.only:
        show(bare_calls.run())
    if "slots" in arguments.only:
        show(slots.run(arguments.device))
        growth = slots.memory_growth(arguments.device)
        say(
            f"Ten million round trips: resident memory grew by {growth} bytes.", growth < FLAT_BYTES
        )
        show(slots.crowded_exports())
    # Before any operator of ours exists, so that undo() leaves torch wholly as it comes.
    if "accelerate" in arguments.only:
        show(acceleration.run())
    if "libraries" in arguments.only:
        show(acceleration.run_libraries(say))
        show(shapes.run_cute())
    if "training" in arguments.only:
        show(training.run())
    if "operators" in arguments.only:
        show(operators.run())
        show(ways.rows(times := ways.run()))
        if arguments.chart:
            chart.draw(ways.TITLE, times, arguments.chart)
    if "cuda" in arguments.only:
        show(cuda.run())
    if "triton" in arguments.only:
        from . import launches

        show(launches.run())
        show(launches.run_libraries(say))
    if "conversions" in arguments.only:
        show(conversions.run())
    if "kit" in arguments.only:
        show(kit.run())
        show(library.run())
    if "shapes" in arguments.only:
        show(shapes.run())
    if "results" in arguments.only:
        show(results.run())
    if "startup" in arguments.only:
        show(startup.run())
        hook = startup.hook_ms()
        limit = startup.HOOK_LIMIT_MS
        say(f"The hook adds {hook:.1f} ms to `import torch` (limit {limit} ms).", hook <= limit)
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
