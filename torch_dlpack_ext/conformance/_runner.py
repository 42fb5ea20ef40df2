"""Drives the worker process, and replaces it after a crash or a hang."""

import collections
import contextlib
import json
import os
import queue
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from typing import Any

from .. import status
from ._probes import probes
from ._report import CRASH, NOTE, Finding, Report

_START_LIMIT_S = 120
# A new worker takes seconds, so a rule that keeps crashing is given up.
_CRASHES_PER_RULE = 3
# Its transforms import torch's compiler at their first use, which takes seconds.
_EXTRA_SECONDS = {"torch.memory": 30}
_CRASH_REMEDY = "check the input before using it, and return -1 with an error"
_HANG_REMEDY = "look for a wait on the GIL or a lock, or raise the time limit"
# Freed memory is overwritten, and Python's allocator notices a missing GIL.
_STRICT_MEMORY = {
    "PYTHONMALLOC": "debug",
    "MALLOC_PERTURB_": "165",
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0",
}


class TargetError(ValueError):
    """The target does not name something that can be checked."""


class _WorkerLostError(Exception):
    def __init__(self, how: str, hung: bool) -> None:
        super().__init__(how)
        self.hung = hung


class _Worker:
    def __init__(self, target: str, stack: contextlib.ExitStack) -> None:
        search_path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        owner = [str(status().owner)] if target == "torch" else []
        self._output = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._process = stack.enter_context(
            subprocess.Popen(
                [sys.executable, "-m", f"{__package__}._worker", target, *owner],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._output,
                bufsize=0,
                env={**_STRICT_MEMORY, **os.environ, "PYTHONPATH": search_path},
            )
        )
        stack.callback(self._process.kill)
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            for line in self._process.stdout or ():
                self._lines.put(line)
        self._lines.put(b"")

    def ask(self, case: int, time_limit: float) -> Any:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):
            self._process.stdin.write(b"%d\n" % case)
        return self.answer(time_limit)

    def answer(self, time_limit: float) -> Any:
        try:
            while line := self._lines.get(timeout=time_limit):
                # Anything else was printed before the worker took over the stream.
                if line.startswith(b"answer "):
                    return json.loads(line.removeprefix(b"answer "))
            code = self._process.wait(time_limit)
        except (queue.Empty, subprocess.TimeoutExpired):
            raise _WorkerLostError(f"hung for {time_limit:.1f} s", hung=True) from None
        self._output.seek(0)
        said = self._output.read().decode(errors="replace")
        clues = re.findall(
            r"(?:what\(\): +|Fatal Python error: |^\w+Error: )(.{1,120})", said, re.M
        )
        how = f"died: {signal.strsignal(-code)}" if code < 0 else f"exited with code {code}"
        raise _WorkerLostError(f"{how} ({clues[-1]})" if clues else how, hung=False)


@contextlib.contextmanager
def _started(target: str) -> Iterator[tuple[_Worker, list[list[str]], float]]:
    """A worker, the rule and label of each of its cases, and the seconds that samples take."""
    with contextlib.ExitStack() as stack:
        worker = _Worker(target, stack)
        try:
            greeting = worker.answer(_START_LIMIT_S)
        except _WorkerLostError as lost:
            raise TargetError(f"while loading {target}, the process {lost}") from None
        if isinstance(greeting, str):
            raise TargetError(greeting)
        yield worker, greeting[0], greeting[1]


def _name_of(target: object) -> str:
    if callable(target) and hasattr(target, "__qualname__"):
        target = f"{target.__module__}:{target.__qualname__}"
    if not isinstance(target, str) or not re.fullmatch(r"torch|torch-native|.+:.+", target):
        shown = repr(target) if isinstance(target, str) else f"a {type(target).__name__}"
        raise TargetError(f"{shown} is not a target; give torch, torch-native or module:function")
    if target.startswith("__main__:"):
        raise TargetError(f"a new process cannot import {target}; move the function to a module")
    return target


def check(
    target: str | Callable[[], object] = "torch",
    *,
    time_limit: float = 5,
    progress: Callable[[str], object] | None = None,
) -> Report:
    """Check a table, and return the findings.

    `target` is "torch" (the active table), "torch-native" (torch's own), or "module:function": an
    importable function, which may also be passed itself, that returns fresh sample objects.
    `time_limit` is in seconds per case. `progress` gets a line as each rule starts.
    Raises TargetError for a target that cannot be loaded, and RuntimeError where our library,
    which makes the calls, is missing or fails to load.
    """
    target = _name_of(target)
    if not 0 < time_limit < 1e6:
        raise ValueError(f"time_limit is {time_limit}; give a positive number of seconds")
    probes()
    findings: list[Finding] = []
    crashes: collections.Counter[str] = collections.Counter()
    done = ran = 0
    while True:
        with _started(target) as (worker, cases, sample_seconds):
            for index, (rule, label) in enumerate(cases[done:], done):
                done = index + 1
                if progress and (index == 0 or cases[index - 1][0] != rule):
                    progress(f"[{done}/{len(cases)}] {rule}")
                if crashes[rule] >= _CRASHES_PER_RULE:
                    findings.append(Finding(NOTE, rule, label, "not run after the crashes", ""))
                    continue
                ran += 1
                case_limit = time_limit + 2 * sample_seconds + _EXTRA_SECONDS.get(rule, 0)
                try:
                    findings += [
                        Finding(s, rule, label, m, r) for s, m, r in worker.ask(index, case_limit)
                    ]
                except _WorkerLostError as lost:
                    crashes[rule] += _CRASHES_PER_RULE if lost.hung else 1
                    remedy = _HANG_REMEDY if lost.hung else _CRASH_REMEDY
                    findings.append(Finding(CRASH, rule, label, f"the process {lost}", remedy))
                    break
            if done >= len(cases):
                return Report(target, ran, tuple(findings))
