"""The profile of a whole program, with the Python processes that it starts."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

from .ledger import Counts, Ledger, read_ledgers
from .profiler import Profile, in_background
from .report import Report
from .signals import wait_passing_signals

# Names the folder for the ledgers. _torch_dlpack_ext/hook.py imports this package where it is set.
_VARIABLE = "TORCH_DLPACK_EXT_PROFILE_FOLDER"
# Where `import torch` does not load us, each Python runs this, and then any file that it hides.
_SITECUSTOMIZE = """
import contextlib, os, sys
from _torch_dlpack_ext.arrival import Arrival

Arrival("torch", lambda: __import__("torch_dlpack_ext")).expect()
sys.path.remove(os.path.dirname(__file__))
this = sys.modules.pop(__name__)
with contextlib.suppress(ImportError):
    import sitecustomize
sys.modules.setdefault(__name__, this)
"""


class _SharedProfile(Profile):
    def __init__(self, folder: str) -> None:
        def open_ledger() -> None:
            self._clock.ledger = Ledger(folder)

        super().__init__()
        open_ledger()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=open_ledger)

    def __enter__(self) -> Profile:
        in_background.append(super().__enter__())
        return self


class ProgramReport(Report):
    def __init__(self, folder: str, command: str) -> None:
        self._counts, self._command = [*read_ledgers(folder)], command

    def _processes(self) -> list[Counts]:
        return self._counts


def _interpreter_options() -> list[str]:
    """Those before our own `-m torch_dlpack_ext`, which may be joined to them, as in `-Om`."""
    *options, module = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    joined = (module.removesuffix("torch_dlpack_ext") or options.pop()).removesuffix("m")
    return options + [joined] * (joined != "-")


def profile_program(program: list[str], is_module: bool) -> tuple[int, Report]:
    """Runs it to its end as `python` does. Returns its exit code, as `subprocess` gives it."""
    program = program[1:] if program[:1] == ["--"] else program
    if not program:
        raise ValueError("no program was given; add script.py, or -m and a module's name")
    if not is_module and not os.path.exists(program[0]):
        raise ValueError(f"there is no file {program[0]}; for a module, use -m")
    arguments = [*_interpreter_options(), *["-m"] * is_module, *program]
    prefix = "torch_dlpack_ext-profile-"
    with tempfile.TemporaryDirectory(prefix=prefix, ignore_cleanup_errors=True) as folder:
        variables = os.environ | {_VARIABLE: folder}
        if "torch_dlpack_ext_autoload" not in sys.modules:
            Path(folder, "sitecustomize.py").write_text(_SITECUSTOMIZE)
            earlier = filter(None, [os.environ.get("PYTHONPATH")])
            variables["PYTHONPATH"] = os.pathsep.join([folder, *earlier])
        process = subprocess.Popen([sys.executable, *arguments], env=variables, close_fds=False)
        code = wait_passing_signals(process, arguments, folder)
        return code, ProgramReport(folder, shlex.join(["python", *arguments]))


def profile_from_environment() -> None:
    """In the program or a worker: counts its calls from now on, for as long as it lives."""
    if os.path.isdir(folder := os.environ.get(_VARIABLE, "")):
        try:
            _SharedProfile(folder).__enter__()
        except RuntimeError as error:
            warnings.warn(f"this process is not profiled: {error}", RuntimeWarning, stacklevel=1)
