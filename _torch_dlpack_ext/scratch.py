"""The folders in which a build works. They lie beside its result, so that a rename publishes it."""

import contextlib
import shutil
import sys
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

# Old folders with this prefix are deleted from the cache, which may be any folder of the user's.
PREFIX = ".torch_dlpack_ext-scratch-"


@contextlib.contextmanager
def folder_in(parent: Path) -> Iterator[Path]:
    """A new folder, to which only those can write who can replace the result anyway.

    Not tempfile's. On Windows that tries without end where an ACL forbids writing, and a file that
    leaves its folder can still be read only by its maker, who may be an elevated prompt.
    """
    folder = parent / f"{PREFIX}{uuid.uuid4().hex[:12]}"
    folder.mkdir(0o777 if sys.platform == "win32" else 0o700)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def remove_abandoned(parent: Path) -> None:
    """By age, since a fresh one may belong to another host."""
    for leftover in parent.glob(f"{PREFIX}*"):
        with contextlib.suppress(OSError):
            if time.time() - leftover.stat().st_mtime > 24 * 3600:
                shutil.rmtree(leftover)
