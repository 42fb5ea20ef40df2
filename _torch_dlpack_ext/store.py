"""Library files, named KEY.CHECKSUM.USER.so so that one rename publishes a file and its proof."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import stat
import sys
import zlib
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, BinaryIO, cast

from . import fingerprint, trust
from .settings import user_tag

if TYPE_CHECKING:
    from ._native import Native

_SUFFIX = ".pyd" if sys.platform == "win32" else ".so"
_MODULE_NAME = "_torch_dlpack_ext._native"
# The checker's probes lie beside each library, with this before its key.
PROBES_PREFIX = "probes-"


class UnusableLibraryError(Exception):
    pass


class UntrustedLibraryError(UnusableLibraryError):
    """Loading it would let another user run code in this process."""


def _name_start(key: str, content: bytes) -> str:
    return f"{key}.{zlib.crc32(content):08x}."


def libraries_in(folder: Path) -> list[str]:
    """Their names, for any torch. Raises OSError for a folder that cannot be listed."""
    names = sorted(os.listdir(folder))
    return [name for name in names if name.startswith("torch") and name.endswith(_SUFFIX)]


def frozen_name() -> str:
    """It has no checksum, because PyInstaller may strip, compress or sign the file."""
    return fingerprint.frozen_key() + _SUFFIX


def seal(built: Path) -> None:
    """Call this before loading: Windows lets nobody open a loaded library for writing."""
    trust.protect(built)
    with built.open("r+b") as library:
        os.fsync(library.fileno())


def publish(built: Path, folder: Path, key: str) -> Path:
    """Move a sealed library into `folder`, which must be on the same file system."""
    target = folder / f"{_name_start(key, built.read_bytes())}{user_tag()}{_SUFFIX}"
    os.replace(built, target)
    return target


def _open_trusted(path: Path) -> BinaryIO:
    """Judges the open file, since a name may come to stand for another."""
    # Opening a pipe of that name would otherwise wait for ever.
    no_wait = getattr(os, "O_NONBLOCK", 0)
    file = open(path, "rb", opener=lambda name, flags: os.open(name, flags | no_wait))  # noqa: SIM115
    status = os.fstat(file.fileno())
    if not stat.S_ISREG(status.st_mode):
        objection = "is not a regular file"
    elif not trust.has_trusted_owner(path, status):
        objection = f"belongs to user {status.st_uid}, who is not you, root or Python's owner"
    elif trust.is_writable_by_others(path, status):
        objection = f"has mode {stat.S_IMODE(status.st_mode):o}, so other users can write to it"
    else:
        return file
    file.close()
    raise UntrustedLibraryError(f"{path.name} {objection}")


def read_whole(path: Path, key: str) -> bytes:
    """Call this before loading: the dynamic loader kills the process over a truncated file."""
    try:
        with _open_trusted(path) as file:
            content = file.read()
    except OSError as error:
        raise UnusableLibraryError(f"{path.name} cannot be read ({error.strerror})") from error
    if not path.name.startswith(_name_start(key, content)):
        raise UnusableLibraryError(f"{path.name} is truncated or damaged")
    return content


def load(path: Path, key: str) -> Native:
    if key.encode() not in read_whole(path, key):
        raise UnusableLibraryError(f"{path.name} was built for another torch")
    return load_unchecked(path)


def _name_to_load(path: Path) -> str:
    """On Linux, a name under which no other user can put another file before it is loaded."""
    real = Path(os.path.realpath(path))
    with _open_trusted(path) as file:
        # Only Linux's loader is known to take /dev/fd. On macOS that name is no link to the file.
        if sys.platform != "linux":
            return str(real)
        if not trust.can_be_replaced(real) and os.path.samestat(
            real.lstat(), os.fstat(file.fileno())
        ):
            return str(real)
        # Never closed: the dynamic loader takes a name that it has seen for the same library.
        return f"/dev/fd/{os.dup(file.fileno())}"


def import_extension(name: str, path: Path) -> ModuleType:
    origin = _name_to_load(path)
    loader = importlib.machinery.ExtensionFileLoader(name, origin)
    module = importlib.util.module_from_spec(
        importlib.machinery.ModuleSpec(name, loader, origin=origin)
    )
    module.__file__ = str(path)
    loader.exec_module(module)
    return module


def load_unchecked(path: Path) -> Native:
    try:
        module = import_extension(_MODULE_NAME, path)
        module.self_test()
    except UntrustedLibraryError:
        raise
    except Exception as error:
        raise UnusableLibraryError(f"{path.name} does not work here ({error})") from error
    # So that its functions can be pickled.
    sys.modules[_MODULE_NAME] = module
    return cast("Native", module)
