"""The profile of a whole program, with the Python processes that it starts."""

from __future__ import annotations

import os
import signal
import subprocess
import tempfile
import warnings

from .ledger import Counts, Ledger, read_ledgers
from .profiler import Profile
from .report import Report

# Names the folder for the ledgers. _torch_dlpack_ext/hook.py imports this package where it is set.
_VARIABLE = "TORCH_DLPACK_EXT_PROFILE_FOLDER"


class _SharedProfile(Profile):
    def __init__(self, folder: str) -> None:
        super().__init__()
        self._folder = folder
        self._open_ledger()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._open_ledger)

    def _open_ledger(self) -> None:
        try:
            self._ledger = Ledger(self._folder)
        except OSError:  # the command has ended, and has taken the folder away
            self._ledger = Ledger()


class ProgramReport(Report):
    def __init__(self, folder: str) -> None:
        self._counts = [*read_ledgers(folder)]

    def _processes(self) -> list[Counts]:
        return self._counts


def profile_command(command: list[str]) -> tuple[int, Report]:
    """Runs a Python program to its end. Returns its exit code, as a shell would give it."""
    with tempfile.TemporaryDirectory(
        prefix="torch_dlpack_ext-profile-", ignore_cleanup_errors=True
    ) as folder:
        program = subprocess.Popen(command, env=os.environ | {_VARIABLE: folder}, close_fds=False)
        # The terminal interrupts the program too, and the report should follow that.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, lambda *_: program.terminate())
        code = program.wait()
        return code if code >= 0 else 128 - code, ProgramReport(folder)


def profile_from_environment() -> None:
    """In the program or a worker: counts its calls from now on, for as long as it lives."""
    if os.path.isdir(folder := os.environ.get(_VARIABLE, "")):
        try:
            _SharedProfile(folder).__enter__()
        except RuntimeError as error:
            warnings.warn(f"this process is not profiled: {error}", RuntimeWarning, stacklevel=1)
