"""What a program pays for dispatching operators with Python kernels.

Each call is timed as a whole, and its kernel apart. The difference, less what the clocks themselves
take, is its dispatch. The call takes the route that it would take without the profile.
"""

from __future__ import annotations

import dataclasses
import functools
import statistics
import threading
from collections.abc import Callable
from time import perf_counter_ns
from typing import Any

from .. import self_test
from ..accelerate import is_accelerated, namespace_of
from ..explain import decide, describe_decision
from ..native import lock, native, unseen
from ..routes import attach
from ..routes.attach import Attachment
from ..torch_internals import TORCHS_NAMESPACES
from .kernel_clock import Function, KernelClocks
from .profile_report import Report, Tally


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
        super().__init__()
        self._frames = _Frames()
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
        self._start = perf_counter_ns()
        return self

    def __exit__(self, *error: object) -> None:
        self._add_run(perf_counter_ns() - self._start)
        with lock:
            self._clocks.remove_all()
            self._clocked.clear()
            attach.set_newcomer_hook(self._watch, is_wanted=False)
            attach.set_observer(None)

    @staticmethod
    def _watch(operator: Any) -> None:
        if namespace_of(operator) not in TORCHS_NAMESPACES:
            attach.attach_to_foreign(operator, is_active=is_accelerated(namespace_of(operator)))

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
        if not attachment.is_attached or not attachment.spec.python_kernels:
            return call(*args, **kwargs)
        if self._clocked.get(attachment) is not attachment.route:
            unseen(self._add_clocks)(attachment)
        went_direct = attachment.is_active and route != "registered"
        if went_direct:
            call = functools.partial(attachment.route.run, call)
        stack = self._frames.stack
        caller, frame = stack[-1], _Frame(attachment)
        stack.append(frame)
        start = perf_counter_ns()
        try:
            return call(*args, **kwargs)
        finally:
            spent = perf_counter_ns() - start - frame.nested_in_dispatch
            stack.pop()
            if went_direct and not frame.kernel_runs:  # a tvm-ffi function, which has no clock
                frame.kernel = max(spent - deciding, 0)
            dispatch = max(spent - frame.kernel - self._clock_ns * frame.kernel_runs, 0)
            tally = self._tally_of(attachment.spec.signature.name)
            tally.dispatch_ns += dispatch
            tally.kernel_ns += frame.kernel - frame.nested_in_kernel
            if route != "registered" and not went_direct:
                # Deciding is most of what the direct route would do instead.
                tally.saving_ns += max(dispatch - deciding, 0)
            # A mode or a subclass calls the operator again on its way to the kernel.
            if caller.attachment is not attachment or caller.is_in_kernel:
                self._count(tally, decision, args, kwargs)
            if caller.is_in_kernel:
                caller.nested_in_kernel += perf_counter_ns() - entered
            else:
                caller.nested_in_dispatch += perf_counter_ns() - entered

    @staticmethod
    def _count(tally: Tally, decision: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        tally.calls += 1
        if decision[1] == "registered":
            cause = decision[2:]
            if cause not in tally.words:
                tally.words[cause] = describe_decision(decision, args, kwargs).reason
            tally.declined[cause] += 1


def profile() -> Profile:
    """Return a context manager that times the calls of operators with Python kernels.

    It sees all threads, and changes no call's route. Printing it afterwards gives a table, and the
    most that accelerate() could save. One profile can run at a time.
    """
    return Profile()
