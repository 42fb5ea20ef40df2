"""Building into the cache: once for all of a user's processes, and not again after a failure."""

import contextlib
import dataclasses
import errno
import os
import subprocess
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

import filelock

from . import failure, scratch, settings
from .failure import RUN_BUILD, UnavailableError

_TIME_LIMIT_S = 900
# The lock only saves work, so a holder that was stopped delays the others by no more than this.
_PATIENCE_S = 180
_OTHER_CACHE = (
    f"set TORCH_DLPACK_EXT_CACHE_DIR to a writable folder with free space, then {RUN_BUILD}"
)


def _announce(message: str) -> None:
    # A closed or missing stderr is no reason to fail.
    with contextlib.suppress(AttributeError, OSError, ValueError):
        sys.stderr.write(f"torch_dlpack_ext: {message}\n")
        sys.stderr.flush()


def _search_path() -> str:
    """This process's, but a script's folder comes last: its modules could hide setuptools' own."""
    import torch

    first, *rest = (os.path.abspath(entry) for entry in sys.path if isinstance(entry, str))
    ours = str(settings.PACKAGE_DIR.parent)
    is_needed = first in (ours, str(Path(torch.__file__).absolute().parent.parent))
    return os.pathsep.join([first, *rest, ours] if is_needed else [*rest, ours, first])


@dataclasses.dataclass(frozen=True)
class Build:
    cache: Path
    key: str

    @property
    def log(self) -> Path:
        return settings.build_log(self.cache, self.key)

    def _compile(self) -> int:
        """In a child, so that setuptools, its output and any crash stay out of this process."""
        environment = {**os.environ, **failure.LOG_VARIABLES, "PYTHONPATH": _search_path()}
        command = [sys.executable, "-m", f"{__package__}.compile", str(self.cache)]
        command += ["--key", self.key]
        # Empty, as Python imports from it; private, as hosts with no common lock each write a log.
        with scratch.folder_in(self.cache) as private:
            private_log = private / "log"

            def compile_with(*options: str) -> int:
                whole = [*command, *options]
                with private_log.open("ab", buffering=0) as output:
                    output.write(f"{subprocess.list2cmdline(whole)}\n".encode(errors="replace"))
                    try:
                        return subprocess.call(
                            whole,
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

            try:
                return failure.compile_with_fallback(compile_with, private_log)
            finally:
                with contextlib.suppress(FileNotFoundError):
                    os.replace(private_log, self.log)

    def record(self, error: UnavailableError) -> None:
        """So that the next import does not build again."""
        with contextlib.suppress(OSError):
            failure.record(error, self.log)

    def run(self, *, retry: bool) -> None:
        """Puts a library into the cache, or raises UnavailableError."""
        import torch

        if not retry and (earlier := failure.recorded(self.log)):
            raise earlier
        if not sys.executable or getattr(sys, "frozen", False):  # the child would be the app
            raise UnavailableError("this Python is embedded", f"{RUN_BUILD} ahead")
        version = torch.__version__
        _announce(f"building the library for torch {version} in {self.cache} (needed once)")
        exit_code = self._compile()
        if exit_code == 0:
            failure.record_beside(self.log).unlink(missing_ok=True)
            return
        error = failure.diagnose(self.log, exit_code)
        if exit_code not in failure.INTERRUPTED:
            self.record(error)
        raise error.with_log(self.log)


def _wait_for(lock: filelock.BaseFileLock) -> None:
    """Returns without the lock after a long wait, and where the file system has no locks."""
    with contextlib.suppress(OSError, NotImplementedError, UserWarning), warnings.catch_warnings():
        # filelock warns before it turns to a marker file, which a killed holder would leave behind.
        warnings.filterwarnings("error", ".*SoftFileLock", UserWarning)
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            _announce("waiting for another process's build")
            lock.acquire(timeout=_PATIENCE_S)


@contextlib.contextmanager
def exclusive_build(key: str) -> Iterator[Build]:
    cache = settings.cache_dir()
    if cache is None:
        raise UnavailableError(
            "there is no home folder to build in, so no log either", _OTHER_CACHE
        )
    build = Build(cache, key)
    try:
        cache.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(build.log.with_suffix(".lock"))
        try:
            _wait_for(lock)
            yield build
        finally:
            lock.release()
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        problem = "the disk is full" if full else error.strerror
        cause = f"cannot build or write a log in {cache}: {problem}"
        raise UnavailableError(cause, _OTHER_CACHE) from error
