"""The profile of a whole program, with the Python processes that it starts."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator

from .ledger import Counts, Ledger, read_ledgers
from .profile_report import Report
from .profiler import Profile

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
    def __init__(self) -> None:
        self.counts: list[Counts] = []

    def _processes(self) -> list[Counts]:
        return self.counts


@contextlib.contextmanager
def profile_with_workers() -> Iterator[Report]:
    """The report is filled in at the end of the block."""
    report = ProgramReport()
    # Not a TemporaryDirectory, whose finalizer a forked worker would run at its exit.
    folder, owner = tempfile.mkdtemp(prefix="torch_dlpack_ext-profile-"), os.getpid()
    os.environ[_VARIABLE] = folder
    try:
        with _SharedProfile(folder):
            yield report
        report.counts += read_ledgers(folder)
    finally:
        if os.getpid() == owner:
            shutil.rmtree(folder, ignore_errors=True)


def profile_from_environment() -> None:
    """In a worker: counts its calls from now on, for as long as it lives."""
    if os.path.isdir(folder := os.environ.get(_VARIABLE, "")):
        try:
            _SharedProfile(folder).__enter__()
        except RuntimeError as error:
            warnings.warn(f"this process is not profiled: {error}", RuntimeWarning, stacklevel=1)
