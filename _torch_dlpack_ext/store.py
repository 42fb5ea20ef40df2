"""Library files, named KEY.CHECKSUM.USER.so so that one rename publishes a file and its proof."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
import zlib
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, cast

from .settings import user_tag

if TYPE_CHECKING:
    from ._native import Native

_SUFFIX = ".pyd" if sys.platform == "win32" else ".so"
_MODULE_NAME = "_torch_dlpack_ext._native"
# The checker's probes lie beside each library, with this before its key.
PROBES_PREFIX = "probes-"


class UnusableLibraryError(Exception):
    pass


def _name_start(key: str, content: bytes) -> str:
    return f"{key}.{zlib.crc32(content):08x}."


def libraries_in(folder: Path) -> list[str]:
    """Their names, for any torch. Raises OSError for a folder that cannot be listed."""
    names = sorted(os.listdir(folder))
    return [name for name in names if name.startswith("torch") and name.endswith(_SUFFIX)]


def publish(built: Path, folder: Path, key: str) -> Path:
    """Move a finished library into `folder`, which must be on the same file system."""
    with built.open("r+b") as library:
        target = folder / f"{_name_start(key, library.read())}{user_tag()}{_SUFFIX}"
        os.fsync(library.fileno())
    os.replace(built, target)
    return target


def read_whole(path: Path, key: str) -> bytes:
    """Call this before loading: the dynamic loader kills the process over a truncated file."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UnusableLibraryError(f"{path.name} cannot be read ({error.strerror})") from error
    if not path.name.startswith(_name_start(key, content)):
        raise UnusableLibraryError(f"{path.name} is truncated or damaged")
    return content


def load(path: Path, key: str) -> Native:
    if key.encode() not in read_whole(path, key):
        raise UnusableLibraryError(f"{path.name} was built for another torch")
    return load_unchecked(path)


def import_extension(name: str, path: Path) -> ModuleType:
    loader = importlib.machinery.ExtensionFileLoader(name, str(path))
    spec = importlib.machinery.ModuleSpec(name, loader, origin=str(path))
    spec.has_location = True
    module = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def load_unchecked(path: Path) -> Native:
    try:
        module = import_extension(_MODULE_NAME, path)
        module.self_test()
    except Exception as error:
        raise UnusableLibraryError(f"{path.name} does not work here ({error})") from error
    # So that its functions can be pickled.
    sys.modules[_MODULE_NAME] = module
    return cast("Native", module)
