"""A profile's figures, as a table and as JSON."""

from __future__ import annotations

import collections
import json
from collections.abc import Sequence
from typing import Any

from .._accelerate import VARIABLE
from .ledger import (
    CALLS,
    DISPATCH,
    FIRST_CALL,
    KERNEL,
    LAST_CALL,
    OWN_COST,
    SAVING,
    Counts,
    Outcome,
)

Rows = list[tuple[Outcome, Sequence[float]]]


def _total(rows: Rows, column: int, route: str | None = None) -> float:
    return sum(numbers[column] for outcome, numbers in rows if route in (None, outcome.route))


def _summarise(name: str, rows: Rows) -> dict[str, Any]:
    reasons: collections.Counter[str | None] = collections.Counter()
    for outcome, numbers in rows:
        if outcome.route == "registered":
            reasons[outcome.reason] += int(numbers[CALLS])
    calls = int(_total(rows, CALLS))
    return {
        "operator": name,
        "calls": calls,
        "dispatch_seconds": _total(rows, DISPATCH) / 1e9,
        "kernel_seconds": _total(rows, KERNEL) / 1e9,
        "direct_share": 1 - reasons.total() / max(calls, 1),
        "reason": reasons.most_common(1)[0][0] if reasons.total() else None,
        "saving_seconds": _total(rows, SAVING) / 1e9,
    }


def _run_time(counts: Counts) -> float:
    process, rows = counts
    without_us = process[LAST_CALL] - process[FIRST_CALL] - process[OWN_COST]
    return max(without_us, _total(rows, SAVING))  # the costs of several threads may overlap


def _counted(number: int, one: str, several: str) -> str:
    return f"{number:,} {one if number == 1 else several}"


class Report:
    def _processes(self) -> list[Counts]:
        raise NotImplementedError

    def _summary(self) -> dict[str, Any]:
        processes = self._processes()
        rows = [row for _, own in processes for row in own]
        by_operator: dict[str, Rows] = {}
        for row in rows:
            by_operator.setdefault(row[0].operator, []).append(row)
        operators = [_summarise(name, own) for name, own in by_operator.items()]
        saving = _total(rows, SAVING)
        wanted = (it for it, numbers in rows if numbers[SAVING] or it.route == "accelerated")
        namespaces = sorted({each.operator.partition("::")[0] for each in wanted})
        return {
            "operators": sorted(operators, key=lambda each: -each["dispatch_seconds"]),
            "processes": len(processes),
            "processes_with_calls": sum(bool(own) for _, own in processes),
            "accelerated_calls": int(_total(rows, CALLS, "accelerated")),
            "run_seconds": sum(map(_run_time, processes)) / 1e9,
            "saving_seconds": saving / 1e9,
            "setting": f"{VARIABLE}={','.join(namespaces)}" if saving else None,
        }

    def to_json(self) -> str:
        """Return the table's figures on one line, with all times in seconds."""
        return json.dumps(self._summary())

    def __str__(self) -> str:
        summary = self._summary()
        operators, processes = summary["operators"], summary["processes"]
        seen = f"The profile saw {_counted(processes, 'process', 'processes')}"
        if not operators:
            return f"{seen}, and no call through torch.ops, so accelerate has nothing to speed up."
        width = max(len("operator"), *(len(row["operator"]) for row in operators))
        lines = [f"{'operator':{width}}     calls  dispatch ms  kernel ms    fast  why not"]
        lines += [
            f"{row['operator']:{width}}{row['calls']:10,}{row['dispatch_seconds'] * 1e3:13.2f}"
            f"{row['kernel_seconds'] * 1e3:11.2f}{row['direct_share']:8.0%}  {row['reason'] or ''}"
            for row in operators
        ]
        callers = f", and {summary['processes_with_calls']} called operators" * (processes > 1)
        return "\n".join([*map(str.rstrip, lines), "", f"{seen}{callers}.", *_advice(summary)])


def _advice(summary: dict[str, Any]) -> list[str]:
    saving, run, lines = summary["saving_seconds"], summary["run_seconds"], []
    if accelerated := summary["accelerated_calls"]:
        calls = _counted(sum(row["calls"] for row in summary["operators"]), "call", "calls")
        lines.append(f"accelerate is on, and sped up {accelerated:,} of {calls}.")
    if saving:
        lines += [
            f"accelerate would save about {saving * 1e3:.2f} ms{' more' if accelerated else ''}, "
            f"{saving / run:.1%} of the {run * 1e3:.2f} ms from the first operator call to the "
            "last. For that, set",
            summary["setting"],
        ]
    return lines or ["accelerate would save nothing: each call is fast already, or cannot be."]
