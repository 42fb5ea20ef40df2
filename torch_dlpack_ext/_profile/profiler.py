"""What a program pays for dispatching operators.

Each call is timed as a whole, and a Python kernel apart. The difference, less what the clocks
themselves take, is its dispatch. conversion_cost.py estimates that for a C++ kernel. The call takes
the route that it would take without the profile.
"""

from __future__ import annotations

import dataclasses
import functools
import statistics
import threading
from collections.abc import Callable
from time import perf_counter_ns
from typing import Any

from .._accelerate import is_accelerated, namespace_of
from .._operator import self_test
from .._operator.explain import decide, describe_decision
from .._operator.native import lock, native, unseen
from .._operator.routes import attach
from .._operator.routes.attach import Attachment
from .._operator.torch_internals import OUR_NAMESPACE
from .conversion_cost import dispatch_cost
from .kernel_clock import Function, KernelClocks
from .ledger import (
    CALLS,
    DISPATCH,
    FIRST_CALL,
    KERNEL,
    LAST_CALL,
    OWN_COST,
    SAVING,
    Counts,
    Ledger,
    Outcome,
)
from .report import Report


@dataclasses.dataclass(slots=True)
class _Frame:
    """One running call. Times are in nanoseconds."""

    attachment: Attachment | None
    is_in_kernel: bool = False
    kernel: int = 0
    kernel_runs: int = 0
    # What other operators' calls took, the profile's work for them included.
    nested_in_kernel: int = 0
    nested_in_dispatch: int = 0


class _Frames(threading.local):
    def __init__(self) -> None:
        self.stack = [_Frame(None)]


class Profile(Report):
    """What profile() returns. After its `with` block, print it or call to_json()."""

    def __init__(self) -> None:
        self._ledger, self._frames = Ledger(), _Frames()
        self._reasons: dict[object, str] = {}
        self._clocks = KernelClocks(self._timed)
        self._clocked: dict[Attachment, object] = {}
        self._clock_ns = 0.0

    def __enter__(self) -> Profile:
        if problem := self_test.verdict().problem:
            raise RuntimeError(f"no profile can be taken: {problem}; see torch_dlpack_ext.status()")
        with lock:
            attach.set_observer(self._observer_of)
            attach.set_newcomer_hook(self._watch, is_wanted=True)
        self._clock_ns = self._measure_clocks()
        return self

    def __exit__(self, *error: object) -> None:
        with lock:
            self._clocks.remove_all()
            self._clocked.clear()
            attach.set_newcomer_hook(self._watch, is_wanted=False)
            attach.set_observer(None)

    def _processes(self) -> list[Counts]:
        return [self._ledger.counts()]

    def _watch(self, operator: Any) -> None:
        start, namespace = perf_counter_ns(), namespace_of(operator)
        if namespace != OUR_NAMESPACE:
            attach.attach_to_foreign(operator, is_active=is_accelerated(namespace))
        if self._ledger.process[FIRST_CALL]:
            self._ledger.process[OWN_COST] += perf_counter_ns() - start

    def _timed(self, function: Function) -> Function:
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

        return timed

    def _measure_clocks(self) -> float:
        """What timing a kernel adds to the rest of its call."""
        module = native()
        assert module is not None
        timed, samples = module.unless_frames_are_hooked(self._timed(slice), slice), []
        for _ in range(1000):
            self._frames.stack.append(frame := _Frame(None))
            start = perf_counter_ns()
            timed(0, 0, 0)
            samples.append(perf_counter_ns() - start - frame.kernel)
            self._frames.stack.pop()
        return statistics.median(samples)

    def _observer_of(self, operator: Any, attachments: list[Attachment]) -> Function:
        module = native()
        assert module is not None
        registered = functools.partial(type(operator).__call__, operator)
        observe = functools.partial(self._observe, registered, attachments)
        return module.unless_frames_are_hooked(observe, registered)

    def _add_clocks(self, attachment: Attachment) -> None:
        with lock:
            self._clocks.add(attachment)
            self._clocked[attachment] = attachment.route

    def _observe(
        self, call: Callable[..., Any], attachments: list[Attachment], /, *args: Any, **kwargs: Any
    ) -> Any:
        entered = perf_counter_ns()
        decision = attachment, route, _, _ = decide(attachments, args, kwargs)
        deciding = perf_counter_ns() - entered
        if not attachment.is_attached or attachment.spec.name.startswith(f"{OUR_NAMESPACE}::"):
            return call(*args, **kwargs)
        if self._clocked.get(attachment) is not attachment.route:
            unseen(self._add_clocks)(attachment)
        outcome = self._outcome_of(decision, len(attachments), args, kwargs)
        went_fast = outcome.route in ("ours", "accelerated")
        if went_fast:
            call = functools.partial(attachment.route.run, call)
        stack = self._frames.stack
        caller, frame = stack[-1], _Frame(attachment)
        stack.append(frame)
        start = perf_counter_ns()
        try:
            return call(*args, **kwargs)
        finally:
            whole = perf_counter_ns() - start
            spent = whole - frame.nested_in_dispatch
            stack.pop()
            clocks, arguments = self._clock_ns * frame.kernel_runs, len(args) + len(kwargs)
            # Deciding is most of what the direct route does.
            fastest: float = deciding
            kernel: float
            if frame.kernel_runs or (attachment.spec.python_kernels and route == "registered"):
                dispatch, kernel = max(spent - frame.kernel - clocks, 0), frame.kernel
            elif route == "boxed" or route == "registered":
                fastest = dispatch_cost(arguments, is_boxed=True)
                dispatch = min(dispatch_cost(arguments, went_fast), spent)
                kernel = spent - dispatch
            else:  # a tvm-ffi function, which has no clock
                dispatch, kernel = min(deciding, spent), max(spent - deciding, 0)
            row, process = self._ledger.row(outcome), self._ledger.process
            row[DISPATCH] += dispatch
            row[KERNEL] += kernel - frame.nested_in_kernel
            if outcome.route == "could be accelerated":
                row[SAVING] += max(dispatch - fastest, 0)
            # A mode or a subclass calls the operator again on its way to the kernel.
            if caller.attachment is not attachment or caller.is_in_kernel:
                row[CALLS] += 1
            process[FIRST_CALL] = min(process[FIRST_CALL] or entered, entered)
            process[LAST_CALL] = left = perf_counter_ns()
            # Getting here and back costs about as much as a kernel's clock.
            process[OWN_COST] += left - entered - whole + clocks + self._clock_ns
            if caller.is_in_kernel:
                caller.nested_in_kernel += left - entered
            else:
                caller.nested_in_dispatch += left - entered

    def _outcome_of(
        self, decision: Any, overloads: int, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Outcome:
        attachment, route, *cause = decision
        name = attachment.spec.signature.name
        if route != "registered":
            if not attachment.is_active:
                return Outcome(name, "could be accelerated")
            return Outcome(name, "ours" if attachment.is_ours else "accelerated")
        if overloads > 1 and not attachment.spec.python_kernels:
            name = attachment.spec.name  # only torch knows which overload it picks
        if (key := (name, *cause)) not in self._reasons:
            self._reasons[key] = describe_decision(decision, args, kwargs).reason
        return Outcome(name, "registered", self._reasons[key])


def profile() -> Profile:
    """Return a context manager that times the calls of operators through torch.ops.

    It sees all threads, and changes no call's route. Printing it afterwards gives a table, and
    about what accelerate() would save. One profile can run at a time.
    """
    return Profile()
