"""The checker's own small library, built from csrc/checker/ and stored beside the main one."""

import contextlib
import functools
from pathlib import Path
from types import ModuleType

from _torch_dlpack_ext import library, store
from _torch_dlpack_ext.failure import UnavailableError


class _NoProbesError(UnavailableError):
    def __str__(self) -> str:
        return f"{self.cause}. To fix it, {self.remedy}."


@functools.cache
def probes() -> ModuleType:
    native = library.obtain()
    beside, key = Path(native.__file__), store.PROBES_PREFIX + native.key
    for path in sorted(beside.parent.glob(f"{key}.*")):
        with contextlib.suppress(store.UnusableLibraryError, ImportError):
            store.read_whole(path, key)
            return store.import_extension("_probes", path)
    raise _NoProbesError(
        f"the checker's probes are missing or damaged in {beside.parent}",
        "reinstall torch_dlpack_ext or, if that folder is the cache, delete it",
    )
