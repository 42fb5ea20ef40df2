"""Why there is no library: the error, its diagnosis from a build's log, and its record on disk."""

import importlib.util
import json
import os
import re
import shlex
import shutil
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path

from . import trust

BUILD_COMMAND = "python -m torch_dlpack_ext build"
RUN_BUILD = f"run `{BUILD_COMMAND}`"
REINSTALL = "reinstall torch_dlpack_ext"
NO_TORCH = "the installer kept torch out of sight, or torch was not yet installed"
# For a log that diagnose() can read: English from GCC and MSVC, and UTF-8 from Python, which on
# Windows would otherwise fail to print a path with letters outside the code page.
LOG_VARIABLES = {"LC_MESSAGES": "C", "VSLANG": "1033", "PYTHONIOENCODING": "utf-8:replace"}

_INSTALL_COMPILER = {
    "win32": "install Microsoft's C++ Build Tools",
    "darwin": "install Apple's (`xcode-select --install`)",
}.get(sys.platform, "install one (Debian: g++) or name it in CXX")
# As GCC and Clang write it, and as MSVC does: "error C2236:", "fatal error LNK1120:".
_ERROR = r"(?i)error( [A-Z]+\d+)? ?:"
# What the log says, the cause, the remedy.
_DIAGNOSES = (
    (r"No space left|not enough space|quota exceeded", "the disk is full", "free some space"),
    (
        r"no C\+\+ compiler|cc1plus.*No such file|Visual C\+\+ .* is required"
        r"|xcode-select: |xcrun: error",
        "there is no C++ compiler",
        _INSTALL_COMPILER,
    ),
    (
        r"Python\.h.*(No such file|not found)",
        "Python's headers are missing",
        "install them (Debian: python3-dev)",
    ),
    (r"Killed signal|: Killed|memory exhausted", "the compiler ran out of memory", "free some"),
    (r"No module named 'setuptools'", "setuptools is missing", "install it"),
    (
        r"so other users can write to it|who is not you, root",
        "the cache's file system does not keep a file's owner and mode",
        "set TORCH_DLPACK_EXT_CACHE_DIR to a folder on one that does",
    ),
    (r"sources in .* are not", "the package's C++ sources are missing or damaged", REINSTALL),
)
_NOT_TORCHS_FAULT = (
    *(pattern for pattern, _, _ in _DIAGNOSES),
    r"has no torch|changed after the program began|not finished after|internal compiler error",
    r"(?i)signal terminated|due to signal|out of memory|cannot allocate memory|out of heap space",
)
# The codes for SIGINT, SIGKILL, SIGTERM and Windows' Ctrl-C say nothing about the next attempt.
INTERRUPTED = (-2, -9, -15, 0xC000013A)


class UnavailableError(RuntimeError):
    """The library is missing or fails to load."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        problem = f"torch_dlpack_ext has no library for this torch: {self.cause}"
        return f"{problem}. To fix it, {self.remedy}."

    def with_log(self, log: Path) -> "UnavailableError":
        return UnavailableError(f"{self.cause}; the compiler's log is {log}", self.remedy)


def _text_of(log: Path) -> str:
    return log.read_text(encoding="utf-8", errors="replace")


def compile_with_fallback(compile_with: Callable[..., int], log: Path) -> int:
    """Returns the exit code. `compile_with` takes options of compile.py, and adds to the log.

    The operators rely on more of torch than the table does, so a new torch that breaks them still
    gets the table. A fault of the machine gets no second try, which would lose them for good.
    """
    exit_code = compile_with()
    is_the_machines = any(re.search(pattern, _text_of(log)) for pattern in _NOT_TORCHS_FAULT)
    if exit_code in (0, *INTERRUPTED) or is_the_machines:
        return exit_code
    return compile_with("--without-operators")


def diagnose(log: Path, exit_code: int) -> UnavailableError:
    text = _text_of(log)
    if "has no torch: No module named 'torch'" in text:
        return UnavailableError(NO_TORCH, RUN_BUILD)
    for pattern, cause, remedy in _DIAGNOSES:
        if re.search(pattern, text):
            return UnavailableError(cause, f"{remedy}, then {RUN_BUILD}")
    lines = [line.strip() for line in text.splitlines() if re.search(_ERROR, line)]
    detail = lines[0][:300] if lines else f"exit code {exit_code}"
    return UnavailableError(
        f"the build failed ({detail})", f"mend what the log reports, then {RUN_BUILD}"
    )


def compiler() -> str:
    return os.environ.get("CXX", "").strip() or "c++"


def _has_tools() -> bool:
    """Whether the compiler, Python's headers and setuptools are all there. MSVC hides itself."""
    try:
        has_compiler = sys.platform == "win32" or shutil.which(shlex.split(compiler())[0])
    except ValueError:  # CXX has an open quote
        return False
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    return bool(has_compiler and has_headers and importlib.util.find_spec("setuptools"))


def record_beside(log: Path) -> Path:
    return log.with_suffix(".failed")


def record(error: UnavailableError, log: Path) -> None:
    """Without the log's path, which changes when a wheel is installed."""
    text = json.dumps([error.cause, error.remedy, _has_tools()])
    record_beside(log).write_text(text, encoding="utf-8")


def recorded(log: Path) -> UnavailableError | None:
    """Another user's record is ignored: it would stop the build, and tell the user what to run."""
    path = record_beside(log)
    try:
        if not trust.has_trusted_owner(path, path.lstat()):
            return None
        cause, remedy, had_tools = json.loads(path.read_bytes())
        if not had_tools and _has_tools():  # the user has installed what was missing
            return None
    except (OSError, ValueError, TypeError):
        return None
    error = UnavailableError(str(cause), str(remedy))
    return error.with_log(log) if log.exists() else error
