"""Building into the cache: once for all processes, and not again after a failure."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from . import fingerprint, settings
from .file_lock import exclusive
from .library import UnavailableError

if TYPE_CHECKING:
    from ._native import Native

_TIME_LIMIT_S = 900
_THEN_BUILD = f"then run `{settings.BUILD_COMMAND}`"
_OTHER_CACHE = f"set TORCH_DLPACK_EXT_CACHE_DIR to a writable folder with free space, {_THEN_BUILD}"
# What the log says, the cause, the remedy.
_DIAGNOSES = (
    (r"No space left|quota exceeded", "the disk is full", "free some space"),
    (
        r"no C\+\+ compiler|cc1plus.*No such file|Visual C\+\+ .* is required",
        "there is no C++ compiler",
        "install one (Debian: g++) or name it in CXX",
    ),
    (
        r"Python\.h.*(No such file|not found)",
        "Python's headers are missing",
        "install them (Debian: python3-dev)",
    ),
    (r"Killed signal|: Killed|memory exhausted", "the compiler ran out of memory", "free some"),
    (r"No module named 'setuptools'", "setuptools is missing", "install it"),
)


def _announce(message: str) -> None:
    # A closed or missing stderr is no reason to fail.
    with contextlib.suppress(AttributeError, OSError, ValueError):
        sys.stderr.write(f"torch_dlpack_ext: {message}\n")
        sys.stderr.flush()


def _diagnose(log: Path, exit_code: int) -> UnavailableError:
    text = log.read_text(encoding="utf-8", errors="replace")
    lines = [line.strip() for line in text.splitlines() if re.search(r"(?i)error:", line)]
    detail = lines[0][:200] if lines else f"exit code {exit_code}"
    cause, remedy = f"the build failed ({detail})", "mend what the log reports"
    for pattern, known_cause, known_remedy in _DIAGNOSES:
        if re.search(pattern, text):
            cause, remedy = known_cause, known_remedy
            break
    return UnavailableError(f"{cause}; the compiler's log is {log}", f"{remedy}, {_THEN_BUILD}")


def _search_path() -> str:
    """This process's, but a script's folder comes last: its modules could hide setuptools' own."""
    import torch

    first, *rest = (os.path.abspath(entry) for entry in sys.path if isinstance(entry, str))
    ours = str(settings.PACKAGE_DIR.parent)
    is_needed = first in (ours, str(Path(torch.__file__).absolute().parent.parent))
    return os.pathsep.join([first, *rest, ours] if is_needed else [*rest, ours, first])


def _compile(cache: Path, key: str, log: Path) -> int:
    """In a child, so that setuptools, its output and any crash stay out of the user's process."""
    if not sys.executable:
        raise UnavailableError("this Python is embedded", f"run `{settings.BUILD_COMMAND}` ahead")
    environment = {**os.environ, "PYTHONPATH": _search_path(), "LC_MESSAGES": "C"}
    command = [sys.executable, "-m", f"{__package__}.compile", str(cache), "--key", key]
    # Empty, as Python imports from it; private, as hosts without a common lock each write a log.
    with tempfile.TemporaryDirectory(dir=cache, prefix=settings.SCRATCH_PREFIX) as private:
        private_log = Path(private, "log")
        try:
            with private_log.open("wb", buffering=0) as output:
                output.write(f"{subprocess.list2cmdline(command)}\n".encode(errors="replace"))
                try:
                    return subprocess.call(
                        command,
                        cwd=private,
                        env=environment,
                        stdin=subprocess.DEVNULL,
                        stdout=output,
                        stderr=output,
                        timeout=_TIME_LIMIT_S,
                    )
                except subprocess.TimeoutExpired:
                    output.write(b"error: not finished after %d s\n" % _TIME_LIMIT_S)
                    return 1
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.replace(private_log, log)


def recorded_failure(cache: Path, key: str) -> UnavailableError | None:
    try:
        cause, remedy = json.loads((cache / f"{key}.failed").read_bytes())
    except (OSError, ValueError, TypeError):
        return None
    return UnavailableError(str(cause), str(remedy))


def _build(cache: Path, key: str, search: Callable[[], Native | None]) -> Native:
    import torch

    _announce(f"building the library for torch {torch.__version__} in {cache} (needed once)")
    log, record = cache / f"{key}.log", cache / f"{key}.failed"
    exit_code = _compile(cache, key, log)
    if native := search():
        with contextlib.suppress(OSError):
            record.unlink()
        return native
    failure = _diagnose(log, exit_code)
    # Being interrupted or killed says nothing about the next attempt.
    if exit_code not in (-2, -9, -15):
        with contextlib.suppress(OSError):
            record.write_text(json.dumps([failure.cause, failure.remedy]), encoding="utf-8")
    raise failure


def build_once(search: Callable[[], Native | None], *, retry: bool) -> Native:
    """`search` loads what the cache holds by then, which may be another process's build."""
    cache, key = settings.cache_dir(), fingerprint.key()
    if cache is None:
        raise UnavailableError(
            "there is no home folder to build in, so no log either", _OTHER_CACHE
        )
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with exclusive(
            cache / f"{key}.lock", lambda: _announce("waiting for another process's build")
        ):
            if native := search():
                return native
            if not retry and (failure := recorded_failure(cache, key)):
                raise failure
            return _build(cache, key, search)
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        problem = "the disk is full" if full else error.strerror
        cause = f"cannot build or write a log in {cache}: {problem}"
        raise UnavailableError(cause, _OTHER_CACHE) from error
