"""What a program pays for calling its kernels."""

from __future__ import annotations

from .._operator import self_test
from .._operator.native import lock
from .clock import Clock
from .ledger import Counts
from .operator_calls import OperatorCalls
from .report import Report
from .triton_launches import TritonLaunches
from .tvm_ffi_calls import TvmFfiCalls

# The profile of the whole program, while it runs. It pauses for a block of the program's own.
in_background: list[Profile] = []


class Profile(Report):
    """What profile() returns. After its `with` block, print it or call to_json()."""

    def __init__(self) -> None:
        self._clock = Clock()

    def __enter__(self) -> Profile:
        if problem := self_test.verdict().problem:
            raise RuntimeError(f"no profile can be taken: {problem}; see torch_dlpack_ext.status()")
        clock = self._clock
        self._parts = OperatorCalls(clock), TvmFfiCalls(clock), TritonLaunches(clock)
        with lock:
            self._paused, in_background[:] = [*in_background], []
            for other in self._paused:
                other.__exit__()
            for part in self._parts:
                part.start()
        clock.calibrate()
        return self

    def __exit__(self, *error: object) -> None:
        with lock:
            for part in self._parts:
                part.stop()
            for other in self._paused:
                other.__enter__()

    def _processes(self) -> list[Counts]:
        return [self._clock.ledger.counts()]


def profile() -> Profile:
    """Return a context manager that times operators, tvm-ffi functions and Triton's launches.

    It sees all threads, and changes no call's route. Printing it afterwards gives a table, and
    about what accelerate() would save. One profile can run at a time.
    """
    return Profile()
