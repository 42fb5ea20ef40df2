"""A lock between processes that only saves work: nothing relies on it for safety.

The kernel releases it when its holder dies. `filelock` is not used because, where locking does not
work, it falls back to a marker file that a killed holder leaves behind.
"""

import contextlib
import errno
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

# A holder that was stopped, not killed, delays the others by this much.
_PATIENCE_S = 180

if sys.platform == "win32":
    import msvcrt

    def _lock_or_raise(descriptor: int) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)

else:
    import fcntl

    def _lock_or_raise(descriptor: int) -> None:
        # Unlike flock, a record lock does not pass to a forked child.
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _is_held_elsewhere(descriptor: int) -> bool:
    """Takes the lock if it is free. False also where the file system has no locks."""
    try:
        _lock_or_raise(descriptor)
    except OSError as error:
        return error.errno in (errno.EACCES, errno.EAGAIN)
    return False


@contextlib.contextmanager
def exclusive(path: Path, on_wait: Callable[[], None]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        # Another user's lock file cannot be opened, but the folder may still be writable.
        with contextlib.suppress(PermissionError):
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            stack.callback(os.close, descriptor)
            if _is_held_elsewhere(descriptor):
                on_wait()
                deadline = time.monotonic() + _PATIENCE_S
                while _is_held_elsewhere(descriptor) and time.monotonic() < deadline:
                    time.sleep(0.1)
        yield
