"""Times calls that may lie inside each other, and writes each into the ledger."""

from __future__ import annotations

import dataclasses
import statistics
import threading
from collections.abc import Callable
from time import perf_counter_ns
from typing import Any

from .._operator.compiler_internals import is_tracing
from .._operator.native import unless_frames_are_hooked
from .ledger import (
    CALLS,
    DISPATCH,
    FIRST_CALL,
    KERNEL,
    LAST_CALL,
    LEFT_OUT,
    SAVING,
    Ledger,
    Outcome,
)

Function = Callable[..., Any]
# From a call's time and that of its timed kernels, if it had any: its dispatch, and the dispatch
# that our fastest route would leave. None leaves the call's time out. All are in nanoseconds.
Split = Callable[[float, float | None], tuple[float, float] | None]


@dataclasses.dataclass(slots=True)
class _Frame:
    """One running call."""

    callee: object
    is_in_kernel: bool = False
    kernel: int = 0
    kernel_runs: int = 0
    # What other calls took, the profile's work for them included.
    nested_in_kernel: int = 0
    nested_in_dispatch: int = 0


class _Frames(threading.local):
    def __init__(self) -> None:
        self.stack = [_Frame(None)]


class Clock:
    def __init__(self) -> None:
        self.ledger, self._frames = Ledger(), _Frames()
        self._own_ns, self._was_tracing = 0.0, False
        self.setting_up = 0  # the profile's own work since the last call

    def timed(self, function: Function) -> Function:
        """The same function, whose time counts as a kernel's. Dynamo finds the function itself."""
        frames = self._frames

        def timed(*args: Any, **kwargs: Any) -> Any:
            frame = frames.stack[-1]
            if frame.is_in_kernel:  # called from C++, by a kernel that is being timed
                return function(*args, **kwargs)
            frame.is_in_kernel = True
            start = perf_counter_ns()
            try:
                return function(*args, **kwargs)
            finally:
                frame.kernel += perf_counter_ns() - start
                frame.kernel_runs += 1
                frame.is_in_kernel = False

        return unless_frames_are_hooked(timed, function)

    def calibrate(self) -> None:
        """Finds what timing a kernel adds to the rest of its call."""
        timed, samples = self.timed(slice), []
        for _ in range(1000):
            self._frames.stack.append(frame := _Frame(None))
            start = perf_counter_ns()
            timed(0, 0, 0)
            samples.append(perf_counter_ns() - start - frame.kernel)
            self._frames.stack.pop()
        self._own_ns = statistics.median(samples)

    def skips_call(self) -> bool:
        """True while torch traces. All from the last call before that to the first after is out."""
        was_tracing, self._was_tracing = self._was_tracing, is_tracing()
        process, setting_up, self.setting_up = self.ledger.process, self.setting_up, 0
        if process[FIRST_CALL] and (was_tracing or self._was_tracing):
            process[LEFT_OUT] += (now := perf_counter_ns()) - process[LAST_CALL]
            process[LAST_CALL] = now
        elif process[FIRST_CALL]:
            process[LEFT_OUT] += setting_up
        return self._was_tracing

    def count(
        self,
        callee: object,
        entered: int,
        call: Function,
        outcome: Callable[[], Outcome],
        split: Split,
    ) -> Any:
        """Makes the call. `entered` is when the profile's own work for it began."""
        stack = self._frames.stack
        caller, frame = stack[-1], _Frame(callee)
        stack.append(frame)
        start = perf_counter_ns()
        try:
            return call()
        finally:
            whole = perf_counter_ns() - start
            stack.pop()
            clocks = self._own_ns * frame.kernel_runs
            spent = max(whole - frame.nested_in_dispatch - clocks, frame.kernel)
            found = outcome()
            row, process = self.ledger.row(found), self.ledger.process
            if times := split(spent, frame.kernel if frame.kernel_runs else None):
                row[DISPATCH] += (dispatch := min(times[0], spent))
                row[KERNEL] += spent - dispatch - frame.nested_in_kernel
                if found.route == "could be accelerated":
                    row[SAVING] += max(dispatch - times[1], 0)
            # A mode or a subclass calls the operator again on its way to the kernel.
            if caller.callee is not callee or caller.is_in_kernel:
                row[CALLS] += 1
            process[FIRST_CALL] = min(process[FIRST_CALL] or entered, entered)
            process[LAST_CALL] = left = perf_counter_ns()
            # Getting here and back costs about as much as a kernel's clock.
            process[LEFT_OUT] += left - entered - whole * bool(times) + clocks + self._own_ns
            if caller.is_in_kernel:
                caller.nested_in_kernel += left - entered
            else:
                caller.nested_in_dispatch += left - entered
