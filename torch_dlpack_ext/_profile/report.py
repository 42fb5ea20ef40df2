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
    LEFT_OUT,
    SAVING,
    Counts,
    Outcome,
)

_MOST_SHOWN, _LEAST_ADVISED = 15, 0.01
Rows = list[tuple[Outcome, Sequence[float]]]


def _total(rows: Rows, column: int, route: str | None = None) -> float:
    return sum(numbers[column] for outcome, numbers in rows if route in (None, outcome.route))


def _namespace(outcome: Outcome) -> str:
    return outcome.operator.partition("::")[0] if outcome.kind == "operator" else outcome.kind


def _summarise(name: str, rows: Rows) -> dict[str, Any]:
    reasons: collections.Counter[str | None] = collections.Counter()
    for outcome, numbers in rows:
        if outcome.route == "registered":
            reasons[outcome.reason] += int(numbers[CALLS])
    calls = int(_total(rows, CALLS))
    return {
        "operator": name,
        "kind": rows[0][0].kind,
        "calls": calls,
        "dispatch_seconds": _total(rows, DISPATCH) / 1e9,
        "kernel_seconds": _total(rows, KERNEL) / 1e9,
        "direct_share": 1 - reasons.total() / max(calls, 1),
        "reason": reasons.most_common(1)[0][0] if reasons.total() else None,
        "saving_seconds": _total(rows, SAVING) / 1e9,
    }


def _run_time(counts: Counts) -> float:
    process, rows = counts
    without_us = process[LAST_CALL] - process[FIRST_CALL] - process[LEFT_OUT]
    return max(without_us, _total(rows, SAVING))  # the costs of several threads may overlap


def _counted(number: int, one: str, several: str) -> str:
    return f"{number:,} {one if number == 1 else several}"


class Report:
    _command = "python your_program.py"

    def _processes(self) -> list[Counts]:
        raise NotImplementedError

    def _summary(self) -> dict[str, Any]:
        processes = self._processes()
        rows = [row for _, own in processes for row in own]
        by_operator: dict[tuple[str, str], Rows] = {}
        savings: dict[str, float] = collections.defaultdict(float)
        for outcome, numbers in rows:
            by_operator.setdefault((outcome.operator, outcome.kind), []).append((outcome, numbers))
            savings[_namespace(outcome)] += numbers[SAVING]
        operators = [_summarise(name, own) for (name, _), own in by_operator.items()]
        run = sum(map(_run_time, processes))
        advised = {name for name, saving in savings.items() if saving > _LEAST_ADVISED * run}
        gains = [row for row in rows if _namespace(row[0]) in advised and row[1][SAVING]]
        kept = {_namespace(outcome) for outcome, _ in rows if outcome.route == "accelerated"}
        return {
            "operators": sorted(operators, key=lambda each: -each["dispatch_seconds"]),
            "processes": len(processes),
            "processes_with_calls": sum(bool(own) for _, own in processes),
            "accelerated_calls": int(_total(rows, CALLS, "accelerated")),
            "run_seconds": run / 1e9,
            "saving_seconds": _total(gains or rows, SAVING) / 1e9,
            "saving_is_lower_bound": any(outcome.is_estimate for outcome, _ in gains),
            "setting": f"{VARIABLE}={','.join(sorted(advised | kept))}" if advised else None,
        }

    def to_json(self) -> str:
        """Return the figures of all rows on one line, with all times in seconds."""
        return json.dumps(self._summary())

    def __str__(self) -> str:
        summary = self._summary()
        operators, processes = summary["operators"], summary["processes"]
        seen = f"The profile saw {_counted(processes, 'process', 'processes')}"
        if not operators:
            return f"{seen}, and no call of an operator, a tvm-ffi function or a Triton kernel."
        rows = [(_title(row), row) for row in operators[:_MOST_SHOWN]]
        rows += [(f"total of {len(operators):,}", _sum_of(operators))] * (len(operators) > 1)
        width = max(len("operator"), *(len(title) for title, _ in rows))
        lines = [f"{'operator':{width}}     calls  dispatch ms  kernel ms    fast  why not"]
        lines += [
            f"{title:{width}}{row['calls']:10,}{row['dispatch_seconds'] * 1e3:13.2f}"
            f"{row['kernel_seconds'] * 1e3:11.2f}{row['direct_share']:8.0%}  {row['reason'] or ''}"
            for title, row in rows
        ]
        callers = f", and {summary['processes_with_calls']} called kernels" * (processes > 1)
        advice = _advice(summary, self._command)
        return "\n".join([*map(str.rstrip, lines), "", f"{seen}{callers}.", *advice])


def _title(row: dict[str, Any]) -> str:
    return f"{row['operator']} ({row['kind']})".removesuffix(" (operator)")


def _sum_of(rows: list[dict[str, Any]]) -> dict[str, Any]:
    sums = {
        it: sum(row[it] for row in rows) for it in ("calls", "dispatch_seconds", "kernel_seconds")
    }
    fast = sum(row["calls"] * row["direct_share"] for row in rows)
    return sums | {"direct_share": fast / max(sums["calls"], 1), "reason": None}


def _advice(summary: dict[str, Any], command: str) -> list[str]:
    saving, run, lines = summary["saving_seconds"], summary["run_seconds"], []
    if accelerated := summary["accelerated_calls"]:
        calls = _counted(_sum_of(summary["operators"])["calls"], "call", "calls")
        lines.append(f"accelerate is on, and sped up {accelerated:,} of {calls}.")
    if not (setting := summary["setting"]):
        return lines or ["accelerate would save less than 1% for any namespace."]
    is_bound = summary["saving_is_lower_bound"]
    lines.append(
        f"accelerate would save {'at least' if is_bound else 'about'} {saving * 1e3:.2f} ms"
        f"{' more' if accelerated else ''}, {saving / run:.1%} of the {run * 1e3:.2f} ms from the "
        "first call to the last."
    )
    if is_bound:
        lines += ["Calls of C++ kernels often gain several times that. To measure it, compare"]
        lines += [f"  time {command}", f"  time {setting} {command}"]
    return [*lines, "To turn it on, set", setting]
