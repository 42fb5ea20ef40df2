"""Whose files may be loaded: only those of users who could run code in this process anyway."""

import os
import stat
import sys
from pathlib import Path

from . import settings

_WRITABLE_BY_OTHERS = stat.S_IWGRP | stat.S_IWOTH
# Windows has neither these owners nor these modes. Its default cache is private to the user.
_HAS_OWNERS = sys.platform != "win32"


def _is_trusted(user: int) -> bool:
    if user in (0, os.geteuid()):
        return True
    return any(user == os.stat(prefix).st_uid for prefix in (sys.prefix, sys.base_prefix))


def _package_around(path: Path) -> os.stat_result | None:
    """The status of the package that bundles `path`, whose writers can change its code too."""
    if path.parent == settings.FROZEN_DIR:
        return settings.PACKAGE_DIR.stat()
    return path.parent.parent.stat() if path.parent in settings.package_library_dirs() else None


def has_trusted_owner(path: Path, status: os.stat_result) -> bool:
    if not _HAS_OWNERS or _is_trusted(status.st_uid):
        return True
    package = _package_around(path)
    return package is not None and package.st_uid == status.st_uid


def is_writable_by_others(path: Path, status: os.stat_result) -> bool:
    if not _HAS_OWNERS or not (bits := status.st_mode & _WRITABLE_BY_OTHERS):
        return False
    package = _package_around(path)
    return package is None or package.st_gid != status.st_gid or bool(bits & ~package.st_mode)


def can_be_replaced(path: Path) -> bool:
    """Whether another user could put a file of theirs under this name, which has no links in it."""
    for folder in path.parents:
        status = folder.stat()
        is_open = status.st_mode & _WRITABLE_BY_OTHERS and not status.st_mode & stat.S_ISVTX
        if is_open or not _is_trusted(status.st_uid):
            return True
    return False


def protect(path: Path) -> None:
    """Lets only its owner write a file, whatever the umask was."""
    mode = stat.S_IMODE(path.stat().st_mode)
    if mode & _WRITABLE_BY_OTHERS:
        path.chmod(mode & ~_WRITABLE_BY_OTHERS)
