"""A profile's figures, as a table and as JSON."""

from __future__ import annotations

import collections
import dataclasses
import json
from typing import Any

from ..accelerate import VARIABLE, is_accelerated


@dataclasses.dataclass
class Tally:
    calls: int = 0
    dispatch_ns: float = 0
    kernel_ns: float = 0
    saving_ns: float = 0
    declined: collections.Counter[object] = dataclasses.field(default_factory=collections.Counter)
    words: dict[object, str] = dataclasses.field(default_factory=dict)
    """For each cause in `declined`."""

    def as_row(self, name: str) -> dict[str, Any]:
        main = self.declined.most_common(1)
        return {
            "operator": name,
            "calls": self.calls,
            "dispatch_seconds": self.dispatch_ns / 1e9,
            "kernel_seconds": self.kernel_ns / 1e9,
            "direct_share": 1 - self.declined.total() / max(self.calls, 1),
            "reason": self.words[main[0][0]] if main else None,
            "saving_seconds": self.saving_ns / 1e9,
        }


class Report:
    def __init__(self) -> None:
        self._tallies: dict[str, Tally] = {}
        self._run_ns = 0
        self._accelerated: set[str] = set()

    def _tally_of(self, name: str) -> Tally:
        return self._tallies.get(name) or self._tallies.setdefault(name, Tally())

    def _add_run(self, nanoseconds: int) -> None:
        self._run_ns += nanoseconds
        self._accelerated |= {
            namespace for name in self._tallies if is_accelerated(namespace := name.split("::")[0])
        }

    def _summary(self) -> dict[str, Any]:
        rows = [tally.as_row(name) for name, tally in self._tallies.items()]
        rows.sort(key=lambda row: -row["dispatch_seconds"])
        gaining = {row["operator"].split("::")[0] for row in rows if row["saving_seconds"] > 0}
        namespaces = ",".join(sorted(gaining | self._accelerated))
        return {
            "operators": rows,
            "run_seconds": self._run_ns / 1e9,
            "saving_seconds": sum(row["saving_seconds"] for row in rows),
            "setting": f"{VARIABLE}={namespaces}" if gaining else None,
        }

    def to_json(self) -> str:
        """Return the table's figures on one line, with all times in seconds."""
        return json.dumps(self._summary())

    def __str__(self) -> str:
        summary = self._summary()
        if not summary["operators"]:
            return "No operator with a Python kernel was called, so accelerate would save nothing."
        width = max(len(row["operator"]) for row in summary["operators"])
        lines = [f"{'operator':{width}}     calls  dispatch ms  kernel ms  direct  why not"]
        lines += [
            f"{row['operator']:{width}}{row['calls']:10,}{row['dispatch_seconds'] * 1e3:13.2f}"
            f"{row['kernel_seconds'] * 1e3:11.2f}{row['direct_share']:8.0%}  {row['reason'] or ''}"
            for row in summary["operators"]
        ]
        saving, run = summary["saving_seconds"], summary["run_seconds"]
        if summary["setting"] is None:
            ending = ["accelerate would save nothing of this run."]
        else:
            ending = [
                f"accelerate could save at most {saving * 1e3:.2f} ms of this run's "
                f"{run * 1e3:.2f} ms ({saving / (run or saving):.1%}). To turn it on, set",
                summary["setting"],
            ]
        return "\n".join([*map(str.rstrip, lines), "", *ending])
