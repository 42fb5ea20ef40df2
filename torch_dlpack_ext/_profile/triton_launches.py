"""Counts Triton's launches. The time in its C launcher and the driver counts as the kernel's."""

from __future__ import annotations

import contextlib
import functools
import threading
from time import perf_counter_ns
from typing import Any

from .._accelerate import is_accelerated
from .._operator.native import unless_frames_are_hooked
from .._triton import attach, known
from .clock import Clock, Function
from .ledger import Outcome


class TritonLaunches:
    def __init__(self, clock: Clock) -> None:
        self._clock, self._undo = clock, contextlib.ExitStack()
        self._latest = threading.local()

    def start(self) -> None:
        attach.set_observer(self._observer_of)

    def stop(self) -> None:
        attach.set_observer(None)
        self._undo.close()

    def _observer_of(self, launches: known.Launches, run: Function) -> Function:
        return unless_frames_are_hooked(functools.partial(self._observe, launches, run), run)

    def _add_clock(self, kernel: Any) -> None:
        launcher: Any = getattr(kernel, "_run", None)
        if hasattr(launcher, "launch") and not hasattr(launcher, "has_clock"):
            self._undo.callback(vars(launcher).update, launch=launcher.launch)
            self._undo.callback(delattr, launcher, "has_clock")
            launcher.launch, launcher.has_clock = self._clock.timed(launcher.launch), True

    def _observe(
        self, launches: known.Launches, run: Function, /, *args: Any, **kwargs: Any
    ) -> Any:
        """`run` is that of a kernel or of an autotuner, whose launch counts once."""

        def split(spent: float, kernel: float | None) -> tuple[float, float] | None:
            if tuned is not None:
                return (spent, 0) if len(args[0].cache) == tuned else None
            # A kernel has no clock before its first launch, which compiles or loads it.
            return None if kernel is None else (spent - kernel, deciding)

        if self._clock.skips_call():
            return run(*args, **kwargs)
        entered = perf_counter_ns()
        obstacle = launches.find_obstacle(*args, **kwargs)
        deciding = perf_counter_ns() - entered
        tuned = len(args[0].cache) if hasattr(args[0], "configs") else None
        function = getattr(args[0], "base_fn", args[0].fn)
        route: Any = "accelerated" if is_accelerated(attach.NAMESPACE) else "could be accelerated"
        outcome = Outcome(
            function.__name__, "registered" if obstacle else route, obstacle, "triton"
        )
        self._latest.outcome = outcome  # an autotuner gets that of the launch inside it
        call = functools.partial(run, *args, **kwargs)
        kernel = self._clock.count(function, entered, call, lambda: self._latest.outcome, split)
        self._add_clock(kernel)
        return kernel
